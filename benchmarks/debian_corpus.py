"""Makes a JSONL corpus of real text from Debian's documentation packages. Needs apt-get and dpkg.

python benchmarks/debian_corpus.py benchmarks/work/debian.jsonl
"""

import argparse
import gzip
import html
import json
import random
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

PACKAGES = "linux-doc-6.1 python3.11-doc perl-doc postgresql-doc-15 git-doc debian-handbook manpages-dev".split()  # noqa: SIM905
TEXT_NAMES = re.compile(r"\.(txt|rst|pod|html|yaml|\d\w*)(\.gz)?$")


def documents(folder: Path) -> Iterator[str]:
    for path in sorted(folder.rglob("*")):
        # The kernel's and Python's HTML repeat their text sources.
        repeats_a_source = path.suffix == ".html" and re.search(r"linux-doc|python3", str(path.relative_to(folder)))
        if path.is_symlink() or not path.is_file() or not TEXT_NAMES.search(path.name) or repeats_a_source:
            continue
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        text = content.decode(errors="replace")
        if path.suffix == ".html":
            text = html.unescape(re.sub(r"<(script|style).*?</\1>|<[^>]*>", "", text, flags=re.DOTALL))
        if text.strip():
            yield text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--megabytes", type=int, default=100)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["apt-get", "download", "-qq", *PACKAGES], cwd=folder, check=True)
        for package in Path(folder).glob("*.deb"):
            subprocess.run(["dpkg", "-x", package, Path(folder, "files")], check=True)
        texts = list(dict.fromkeys(documents(Path(folder, "files"))))
    random.Random(0).shuffle(texts)
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    size = count = 0
    with arguments.output.open("w") as file:
        for text in texts:
            file.write(json.dumps({"text": text}) + "\n")
            size, count = size + len(text.encode()), count + 1
            if size >= arguments.megabytes * 10**6:
                break
    print(f"{arguments.output}: {count} documents, {size / 1e6:.1f} MB of text")


if __name__ == "__main__":
    main()
