"""A self-check, which ComfyUI-Manager runs after installing. It installs nothing, asks nothing and never fails."""

import subprocess
import sys
from pathlib import Path

TIME_LIMIT_SECONDS = 180


def main() -> None:
    # In a child, so that a driver that crashes or hangs cannot break the install.
    code = "import sys; sys.path.insert(0, sys.argv[1]); import aule_kernels; aule_kernels.print_backend_info()"
    command = [sys.executable, "-c", code, str(Path(__file__).resolve().parent)]
    try:
        check = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=TIME_LIMIT_SECONDS
        )
    except subprocess.TimeoutExpired:
        print("Aule: the self-check timed out. If ComfyUI hangs too, set AULE_VULKAN=off.")
        return
    if check.returncode == 0:
        print(f"Aule is ready. Its back ends here:\n{check.stdout}", end="")
    else:
        cause = (check.stderr.strip().splitlines() or [f"exit status {check.returncode}"])[-1]
        print(f"Aule: the self-check could not run ({cause}). Run it again once ComfyUI's requirements are in.")


if __name__ == "__main__":
    main()
