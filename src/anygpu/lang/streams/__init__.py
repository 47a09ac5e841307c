"""Streams: generators that bring two operands into fast memory, a slice of the summed axis at a time.

A stream owns its buffers, its prefetching and its barriers. It yields tiles that are valid until the next turn.
"""
