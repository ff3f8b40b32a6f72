"""Replaces each kind of artefact while the disk fills, or in a process that is killed."""

import errno
import os
import resource
import signal
import sys
from pathlib import Path

import keras

import deel_style_lip as lip

WRITERS = {
    "m.keras": lambda model, path: model.save(path),
    "m.weights.h5": lambda model, path: model.save_weights(path),
    "served/1": lambda model, path: lip.export_saved_model(model, path, overwrite=True),
    "plain/1": lambda model, path: model.export(path, verbose=False),
    "m.onnx": lambda model, path: lip.export_onnx(model, path, overwrite=True),
    "m.tflite": lambda model, path: lip.export_litert(model, path, overwrite=True),
}
ROOM = 50_000  # bytes, a fifth of the weights


def new_model():
    return lip.Sequential([keras.Input((256,)), lip.layers.SpectralDense(256)])


if __name__ == "__main__":
    folder, fate, *names = sys.argv[1:]
    model = new_model()
    sys.dont_write_bytecode = True
    # Past the limit a write fails, or the system kills the process in the middle of it.
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL if fate == "killed" else signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (ROOM, ROOM))
    for name in names:
        try:
            WRITERS[name](model, Path(folder, name))
        except OSError as error:
            assert os.strerror(errno.EFBIG) in str(error), error
            print("refused", name)
