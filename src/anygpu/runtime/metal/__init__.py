"""Metal as a driver API, for Apple's chips. No Mac has run it.

Slang's compiler prints the kernels as Metal's source, and the system compiles that. PyObjC makes the calls.
"""
