"""Every use of PyTorch's private names. Each function gives its reason; tests/backend/test_traps.py fails without it."""
