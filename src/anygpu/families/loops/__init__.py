"""The known answers of the kernel language itself, and of the loops that the compiler generates in it."""
