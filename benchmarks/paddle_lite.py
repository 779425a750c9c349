"""Runs a program on Paddle-Lite's x86 kernels, in the Python 3.7 that `paddlelite==2.12` needs.

    python paddle_lite.py PREFIX INPUTS.npz OUTPUTS.npz

The inputs are `in.<feed>` and, for sequences, `in.<feed>.lod`. Once it has written the outputs it prints "done".
It then runs again, and prints that again, for each line that it reads.
"""

import sys

import numpy as np
from paddlelite import lite

prefix, inputs_path, outputs_path = sys.argv[1:]
config = lite.CxxConfig()
config.set_model_file(prefix + ".pdmodel")
config.set_param_file(prefix + ".pdiparams")
config.set_valid_places(
    [
        lite.Place(target, precision)
        for target in (lite.TargetType.X86, lite.TargetType.Host)
        for precision in (lite.PrecisionType.FP32, lite.PrecisionType.INT64)
    ]
)
predictor, inputs = lite.create_paddle_predictor(config), np.load(inputs_path)
for index, name in enumerate(predictor.get_input_names()):
    predictor.get_input(index).from_numpy(inputs["in." + name])
    if "in." + name + ".lod" in inputs:
        predictor.get_input(index).set_lod([inputs["in." + name + ".lod"].tolist()])
predictor.run()
np.savez(outputs_path, *(predictor.get_output(index).numpy() for index in range(len(predictor.get_output_names()))))
print("done", flush=True)
for _ in sys.stdin:
    predictor.run()
    print("done", flush=True)
