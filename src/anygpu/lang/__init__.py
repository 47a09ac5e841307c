"""The kernel language: ordinary Python functions, traced into typed statements and printed as OpenCL C."""
