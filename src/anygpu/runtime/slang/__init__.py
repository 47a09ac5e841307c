"""Vulkan as a driver API, with kernels in Slang.

Slang's compiler is a shared library in the package slangpy, and only child processes need to load it. Vulkan is called
directly, since slangpy's own devices cannot load a binary, and tell neither a chip's kind nor the size of its memory.
"""
