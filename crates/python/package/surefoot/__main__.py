"""The `surefoot` command."""

import signal
import sys

from . import _native, _torch


def main() -> int:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    words = sys.argv[1:]
    # A health check is about one device of Surefoot's, and should not wait for PyTorch.
    is_full_doctor = words[:1] == ["doctor"] and set(words[1:]) <= {"--json"}
    return _native.run_command(sys.argv, _torch.checks() if is_full_doctor else [])


if __name__ == "__main__":
    sys.exit(main())
