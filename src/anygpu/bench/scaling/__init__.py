"""`anygpu bench` under torchrun: how well work scales over the ranks, and how well it might over others."""
