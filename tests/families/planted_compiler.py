"""A child process whose driver has the faults that the variable PLANTED lists, as JSON.

Each is a pattern, what its matches become, and whether that also happens without optimisation. "crash" ends the
process. The source that anygpu printed stays right, as with a real driver.
"""

import json
import os
import re

from anygpu.runtime import examination
from anygpu.runtime.driver_api import Effort
from anygpu.runtime.opencl.driver import Driver

_open, _compile = Driver.__init__, Driver.compile


def open_faulty(driver, description):
    _open(driver, description)
    # So that no wrong program is cached under a right one's key.
    driver.target += os.environ["PLANTED"]


def miscompile(driver, source, effort):
    for pattern, replacement, always in json.loads(os.environ["PLANTED"]):
        if effort is not Effort.NONE or always:
            if replacement == "crash" and re.search(pattern, source):
                os.abort()
            source = re.sub(pattern, replacement, source)
    return _compile(driver, source, effort)


if __name__ == "__main__":
    Driver.__init__, Driver.compile = open_faulty, miscompile
    examination.serve()
