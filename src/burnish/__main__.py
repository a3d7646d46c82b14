"""The `burnish` command."""

import os
import sys

from burnish.utils.environment import get_missing_allocator_variables


def main() -> int:
    if sys.argv[1:2] in (["train"], ["eval"]) and (variables := get_missing_allocator_variables()):
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | variables)

    from burnish import cli

    return cli.main()


if __name__ == "__main__":
    sys.exit(main())
