"""Devices, their memory, their programs and launches. The only package that imports pyopencl."""
