"""ONNX Runtime's Cast to E5M2 gives NaN for values that round up to infinity."""

import numpy as np
import onnxruntime
from onnx import TensorProto, helper

nodes = [
    helper.make_node("Cast", ["x"], ["codes"], to=TensorProto.FLOAT8E5M2, saturate=0),
    helper.make_node("Cast", ["codes"], ["y"], to=TensorProto.FLOAT),
]
ends = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, None)] for name in "xy")
graph = helper.make_graph(nodes, "cast", *ends)
model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
values = np.array([61439, 61440, 65535, 65536], np.float32)
results = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": values})[0]
for value, result in zip(values, results, strict=True):
    print(f"{value} becomes {result}")
