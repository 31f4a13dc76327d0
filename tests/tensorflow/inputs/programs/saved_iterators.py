"""`SAVE_IN [RESTORE_FROM ...]`: saves an iterator of each pipeline, and resumes from others' saves.

It prints, by folder and pipeline, the elements that follow the save, and then a second pass.
"""

import json
import sys
from pathlib import Path

import tensorflow as tf

from matex_comm.serving import tasks
from matex_comm.tensorflow.inputs import programs

programs.ROW_SECONDS = programs.BYTE_SECONDS = 0


def decode(text):
    return tf.io.decode_csv(text, [0])[0]


def words(text):
    return tf.strings.to_number(tf.strings.split(text), tf.int32)


def texts():
    return tf.data.Dataset.from_tensor_slices([f"{n}" for n in range(90)])


def sentences():
    return tf.data.Dataset.from_tensor_slices([f"{n} " * (n % 4 + 1) for n in range(90)])


def files():
    for n in range(90):
        tf.io.write_file(f"{n}", f"{n}")
    return texts()


PIPELINES = {
    "rows": lambda: files().map(lambda path: decode(tf.io.read_file(path))),
    "batches": lambda: texts().shuffle(30, 1).map(decode, 2).repeat(2).batch(4).prefetch(2),
    "shuffled": lambda: texts().map(decode).map(tf.square).shuffle(20, 2).batch(4),
    "filtered": lambda: texts().map(decode).filter(lambda n: n % 3 > 0).shuffle(9, 3).batch(4),
    "padded": lambda: sentences().map(words).padded_batch(4),
}


def rest(iterator, dataset):
    return [[each.numpy().tolist() for each in elements] for elements in (iterator, dataset)]


own, *others = sys.argv[1:]
found = {folder: {} for folder in (own, *others)} | {"sent": {}}
for name, make in PIPELINES.items():
    dataset, sent = make(), tasks.statistics()["bytes_sent"]
    iterator = iter(dataset)
    for _ in range(3):
        next(iterator)
    tf.train.Checkpoint(iterator=iterator).write(f"{own}/{name}")
    found[own][name] = rest(iterator, dataset)
    found["sent"][name] = tasks.statistics()["bytes_sent"] - sent
    for folder in others:
        dataset = make()
        iterator = iter(dataset)
        tf.train.Checkpoint(iterator=iterator).read(f"{folder}/{name}").assert_consumed()
        tf.train.Checkpoint(iterator=iterator).write(f"again/{Path(folder).name}")
        tf.train.Checkpoint(iterator=iterator).read(f"again/{Path(folder).name}")
        found[folder][name] = rest(iterator, dataset)
print(json.dumps(found))
unfinished = iter(texts().repeat().map(decode).shuffle(5).prefetch(10**6))  # at the exit
next(unfinished)
