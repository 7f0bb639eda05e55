"""`python -m rerail.agent.requirements FILE`: what `rerail submit --requirements` runs before the agent starts.

The image is read-only, and may be a virtual environment, where `pip install --user` fails. So pip runs in a new one
that sees the image's packages, and installs only what they lack.
"""

import os
import shutil
import site
import subprocess
import sys
import venv
from importlib import metadata
from pathlib import Path

from rerail.protocol import PACKAGES_VARIABLE


def folder() -> Path | None:
    """Where the packages are, in a pod that has any."""
    home = os.environ.get(PACKAGES_VARIABLE)
    return Path(home, "lib", "python{}.{}".format(*sys.version_info), "site-packages") if home else None


def main() -> int:
    venv.create(home := Path(os.environ[PACKAGES_VARIABLE]), symlinks=True)
    packages = folder()
    assert packages
    (packages / "image.pth").write_text("\n".join(site.getsitepackages()))
    # The image's frameworks stay, and its tensorflow-cpu counts as the tensorflow that most lists ask for.
    version = metadata.version(metadata.packages_distributions()["tensorflow"][0])
    (alias := packages / f"tensorflow-{version}.dist-info").mkdir(exist_ok=True)
    (alias / "METADATA").write_text(f"Metadata-Version: 2.1\nName: tensorflow\nVersion: {version}\n")
    (pins := home / "pins.txt").write_text(f"tensorflow=={version}\nkeras=={metadata.version('keras')}\n")
    pip = [home / "bin/python", "-m", "pip", "install", "--no-cache-dir", "--constraint", pins]
    status = subprocess.call([*map(str, pip), "--requirement", sys.argv[1]])
    shutil.rmtree(alias)
    return status


if __name__ == "__main__":
    sys.exit(main())
