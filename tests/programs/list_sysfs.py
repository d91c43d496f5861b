"""Lists the first card's files with the mode and the text or target of each, under names that all cards share."""

import os
import stat
from pathlib import Path

(card,) = Path("/sys/class/infiniband").iterdir()
pci = (card / "device").resolve()


def show(path):
    text = ""
    if path.is_symlink():
        text = str(path.resolve())
    elif path.is_dir():
        for child in path.iterdir():
            show(child)
    elif path.is_file():
        try:
            with path.open("rb") as file:
                text = repr(file.read(300))
        except OSError as error:
            text = error.strerror
    line = f"{path}\t{stat.filemode(os.lstat(path).st_mode)}\t{text}"
    print(line.replace(str(pci), "PCI").replace(pci.name, "ADDRESS").replace(card.name, "NAME"))


for top in ["module/efa", "bus/pci/drivers/efa", "class/infiniband", "class/infiniband_verbs", "dev/char/231:192"]:
    show(Path("/sys", top))
show(pci)
show(Path("/dev/infiniband"))
