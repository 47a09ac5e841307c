"""Matrix instructions as data, each beside a plain twin that any device can run."""
