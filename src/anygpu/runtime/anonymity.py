"""Takes user names, host names and paths out of messages."""

import contextlib
import getpass
import platform
import re

# In quotes, a path may hold spaces.
_PATH = re.compile(r"""(?<!\w)(['"])[^'"]*[/\\][^'"]*\1|\S*[/\\]\S+""")


def anonymous(message: str) -> str:
    """The start of an error's message, fit to be published."""
    message = _PATH.sub("<path>", message.strip())
    names = [platform.node(), platform.node().partition(".")[0]]
    # A container's user may have no name.
    with contextlib.suppress(KeyError, OSError):
        names.append(getpass.getuser())
    for name in filter(None, names):
        message = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", "<name>", message, flags=re.IGNORECASE)
    return message[:400].encode(errors="replace").decode()
