"""Chooses each kernel's settings from the device's capabilities and the problem's shape."""
