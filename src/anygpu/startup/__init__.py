"""What acts before PyTorch or another library is imported, here or in a child process. It needs only Python itself."""
