"""Seeded sequences of file operations, from Python, commands and workers, and then a failure.

    python files_generated.py REPORTS SEED SEQUENCES FAILURE

Each sequence works in a folder of its own, which starts as `populate` leaves it. Every rank notes
the outcome of each operation in REPORTS.
"""

import gzip
import multiprocessing
import os
import random
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

NAMES = ["a", "b", "c", "d/a", "d/b", "d/e/a", "f/a", "link/b"]
FOLDERS = ["d", "d/e", "f", "g"]
STEPS = 25


def populate(folder):
    (folder / "d/e").mkdir(parents=True)
    (folder / "link").symlink_to("d")
    for name in ("a", "d/a", "d/e/a"):
        (folder / name).write_text(f"old {name}\n")


def disk(top="."):
    found = {}
    for root, folders, names in os.walk(top):
        for path in (Path(root, name) for name in folders + names):
            content = None
            if path.is_symlink():
                content = os.readlink(path)
            elif path.is_file():
                content = path.read_bytes(), bool(path.stat().st_mode & 0o100)
            found[str(path.relative_to(top))] = content
    return dict(sorted(found.items()))


def append(name, text):
    with open(name, "a") as stream:
        return stream.write(text)


def make_unless_there(name):
    if os.path.exists(name):
        return "skipped"
    Path(name).write_text(name)
    return "made"


def in_workers(kind, folder, count):
    os.makedirs(folder, exist_ok=True)
    names = [f"{folder}/part{number}" for number in range(count)]
    pool = ThreadPoolExecutor(2) if kind == "thread" else multiprocessing.get_context(kind).Pool(2)
    with pool:
        made = list(pool.map(make_unless_there, names))
        logged = list(pool.map(log_part, [f"{folder}/log"] * 3))
    return made, logged, sorted(os.listdir(folder))


def log_part(name):
    return append(name, "part\n")


def shell(line):
    result = subprocess.run(line, shell=True, capture_output=True, text=True)
    return result.returncode, result.stdout, bool(result.stderr)


def piped(name, text):
    with subprocess.Popen(["tee", name], stdin=-1, stdout=-1, stderr=-3, text=True) as tee:
        tee.stdin.write(text)
        tee.stdin.close()
        return list(tee.stdout), tee.wait()


def around_a_command(name, text):
    with open(name, "w") as stream:
        print(text, file=stream, flush=True)
        subprocess.run(["echo", "between"], stdout=stream)
        print(text, file=stream)
    return Path(name).read_text()


def unpacked(name, text):
    with gzip.GzipFile(f"{name}.gz", "w", mtime=0) as stream:
        stream.write(text.encode() * 1000)
    return os.system(f"gunzip -f {name}.gz 2> /dev/null"), len(Path(name).read_bytes())


def draw(draws, step):
    x, y = draws.sample(NAMES, 2)
    p, q = draws.sample(FOLDERS, 2)
    text = f"step {step}\n"
    python = [
        (Path(x).write_text, text),
        (Path(y).write_text, text),
        (append, x, text),
        (append, y, ""),
        (os.remove, x),
        (os.replace, x, y),
        (os.rename, p, q),
        (os.makedirs, p),
        (os.chmod, x, 0o755),
        (shutil.rmtree, p),
        (shutil.copyfile, x, y),
        (Path(x).read_bytes,),
        (lambda: sorted(os.listdir(p)),),
        (disk,),
    ]
    commands = [
        (shell, f"echo {step} >> {x}"),
        (shell, f"rm -rf {q}; mkdir {q}; mv {x} {q}/"),
        (shell, f"mv {p} {q}"),
        (shell, f"mkdir {p} && cp {x} {p}/a"),
        (shell, f"rm -r {p} {x}; ls"),
        (shell, f"tar cf - {p} | (mkdir -p g && tar xf - -C g)" if p != "g" else "exit 3"),
        (lambda: os.popen(f"cat {x} 2>&1; echo {step} > c").read(),),
        (piped, x, text),
        (around_a_command, x, text),
        (unpacked, x, text),
    ]
    kind = draws.choices(["thread", "fork", "spawn"], [10, 10, 1])[0]
    group = draws.choices([python, commands, [(in_workers, kind, p, step % 7)]], [12, 7, 1])[0]
    return draws.choice(group)


def main(reports, seed, sequences, failure):
    import matex_comm

    matex_comm.size()
    from fault_steps import RANKS, fail

    from matex_comm.replicas import files

    with files.untouched():
        report = open(f"{reports}/{RANKS.rank}", "w", buffering=1)  # noqa: SIM115
    home, draws, pauses = os.getcwd(), random.Random(seed), random.Random(f"{seed} {RANKS.rank}")
    for sequence in range(int(sequences)):
        os.chdir(f"{home}/{sequence}")
        last = sequence == int(sequences) - 1
        for step in range(draws.randrange(STEPS) if last else STEPS):
            function, *arguments = draw(draws, step)
            time.sleep(0.01 * (pauses.random() < 0.1))
            try:
                outcome = function(*arguments)
            except OSError as error:
                outcome = type(error).__name__
            if draws.random() < 0.2:
                RANKS.numbers(0, "a step")
            print(sequence, step, function.__name__, arguments, repr(outcome), file=report)
        print(sequence, disk(), file=report)

    with open("slow", "w", buffering=1) as stream:
        for line in range(10):
            time.sleep(0.05 * (RANKS.rank == 0 and RANKS.size > 1))
            print(line, file=stream)
    how, _, who = failure.partition(" on ")
    if how != "none" and (who == "all" or RANKS.rank == RANKS.size - 1):
        fail(how)
    RANKS.numbers(0, "the next step")


if __name__ == "__main__":
    main(*sys.argv[1:])
