"""Every use of PyTorch's private names. Each gives its reason, and has a test in tests/backend/test_traps.py."""
