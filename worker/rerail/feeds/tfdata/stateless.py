"""Copies of traced functions whose random ops draw from a seed that can be set before each call.

A stateful random op goes on from wherever its last call has left it. In the copy each is a stateless op, seeded by a
counter of its own that the op advances, so that it also draws anew in each round of a loop.
"""

import contextlib
import functools
import uuid
import zlib

import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.python.eager import context
from tensorflow.python.framework import op_def_registry

from rerail.feeds.tfdata import pipelines, unseeded
from rerail.frameworks.functions import Traced

# For each op: its stateless form, and where among the inputs that takes its seed.
_FORMS = {
    "Multinomial": ("StatelessMultinomial", 2),
    "RandomGamma": ("StatelessRandomGammaV2", 1),
    "RandomShuffle": ("StatelessShuffle", 1),
    "RandomStandardNormal": ("StatelessRandomNormal", 1),
    "RandomUniform": ("StatelessRandomUniform", 1),
    "RandomUniformInt": ("StatelessRandomUniformInt", 1),
    "SampleDistortedBoundingBoxV2": ("StatelessSampleDistortedBoundingBox", 3),
    "TruncatedNormal": ("StatelessTruncatedNormal", 1),
}
_INT32, _INT64 = tf.int32.as_datatype_enum, tf.int64.as_datatype_enum
_PHILOX = 1
_LOOP = "loop"
_XLA = "_XlaMustCompile"


def can_replace(op: str) -> bool:
    return op in _FORMS


def draws_under_xla(function: Traced) -> bool:
    """XLA cannot compile the counters, so a copy does without it."""
    if not any(map(can_replace, pipelines.op_types([function]))):
        return False
    return any(inner.attr[_XLA].b for inner in function.graph.as_graph_def().library.function)


class Counters:
    """Makes the copies, and owns their counters. The copies must not run in two threads at once."""

    def __init__(self) -> None:
        self._names: list[str] = []
        self._functions: list[str] = []

    def copy(self, function: Traced) -> Traced | str:
        """The name of the copy, or the function itself if it has no random op."""
        return self.copy_of(function.name) or function

    def copy_of(self, name: str | bytes) -> str | None:
        """The name of the copy, if the function of that name has a random op."""
        return self._copy(name, ()) if _draws(name) else None

    def set(self, value: tf.Tensor) -> None:
        """Sets every counter, to a value below 2**62. A call adds as much as it makes draws with one op."""
        for name in self._names:
            tf.raw_ops.AssignVariableOp(resource=_handle(name), value=value)

    def close(self) -> None:
        for name in self._names:
            tf.raw_ops.DestroyResourceOp(resource=_handle(name), ignore_lookup_error=True)
        for name in self._functions:
            with contextlib.suppress(tf.errors.OpError):
                context.context().remove_function(name)
        self._names, self._functions = [], []

    def _copy(self, name: str | bytes, within: tuple[str, ...]) -> str:
        """`within` has the branches and loops around it.

        Each call of an inner function gets its own copy, since two calls may run in either order.
        """
        original, function = context.context().get_function_def(name), FunctionDef()
        function.CopyFrom(original)
        function.signature.name = f"{original.signature.name}_{uuid.uuid4().hex}"
        function.attr.pop(_XLA, None)
        apart = unseeded.ops_of(original)
        for node in list(function.node_def):
            for called in (each for each in pipelines.function_attributes(node) if _draws(each.name)):
                inner = within if node.op.endswith("PartitionedCall") else (*within, _condition(node, original))
                called.name = self._copy(called.name, inner)
                node.attr.pop(_XLA, None)
            if "parallel_iterations" in node.attr:
                node.attr["parallel_iterations"].i = 1
            if can_replace(node.op):
                stream = None if node.name in apart else _stream(node, original, within)
                self._replace(node, function, stream or len(self._names))
        context.context().add_function_def(function)
        self._functions.append(function.signature.name)
        return str(function.signature.name)

    def _replace(self, node: NodeDef, function: FunctionDef, stream: object) -> None:
        def add(op: str, *inputs: str, **attributes: object) -> str:
            name = f"{node.name}/rerail_{len(function.node_def)}"
            values = {key: AttrValue(**attr) if isinstance(attr, dict) else attr for key, attr in attributes.items()}
            function.node_def.add(name=name, op=op, input=inputs, attr=values)
            return f"{name}:{op_def_registry.get(op).output_arg[0].name}:0"

        def constant(value: int, dtype: int) -> str:
            return add("Const", value={"tensor": tf.make_tensor_proto(value, dtype)}, dtype={"type": dtype})

        own = zlib.crc32(repr(stream).encode())
        self._names.append(name := f"rerail_counter_{uuid.uuid4().hex}")
        long = {"type": _INT64}
        handle = add("VarHandleOp", shared_name={"s": name.encode()}, dtype=long, shape={"shape": {}})
        count = add("ResourceCountUpTo", handle, limit={"i": tf.int64.max}, T=long)
        stream_number = constant(own, _INT64)
        if op_def_registry.get(node.op).input_arg[0].name == "shape":  # ops that draw unequally many drift apart
            shape = add("Cast", node.input[0], SrcT=node.attr["S" if "S" in node.attr else "T"], DstT=long)
            size = add("Prod", shape, constant(0, _INT32), T=long)
            stream_number = add("AddV2", stream_number, size, T=long)
        seed = [add("Pack", count, stream_number, N={"i": 2}, T=long)]

        old, (op, place), inputs = node.op, _FORMS[node.op], list(node.input)
        attributes = {key: AttrValue.FromString(value.SerializeToString()) for key, value in node.attr.items()}
        if old == "RandomUniformInt":
            attributes["dtype"] = attributes["Tout"]
        elif old == "RandomGamma":  # its shape leaves out that of its parameter
            kind = attributes["S"]
            inner = add("Shape", inputs[1], T=attributes["T"], out_type=kind)
            inputs[0] = add("ConcatV2", inputs[0], inner, constant(0, _INT32), N={"i": 2}, T=kind)
            attributes |= {"dtype": attributes["T"], "T": kind}
        elif old == "RandomShuffle":
            key = add("StatelessRandomGetKeyCounter", *seed, Tseed=long)
            seed = [key, key.replace(":key:", ":counter:"), constant(_PHILOX, _INT32)]
        node.op, node.input[:] = op, [*inputs[:place], *seed, *inputs[place:]]
        node.ClearField("attr")
        for name in (attribute.name for attribute in op_def_registry.get(op).attr):
            if name == "Tseed":
                node.attr[name].type = _INT64
            elif name in attributes:
                node.attr[name].CopyFrom(attributes[name])


def _draws(name: str | bytes) -> bool:
    """An attribute that names a function may name a plain op."""
    nodes = context.context().get_function_def(name).node_def if context.context().has_function(name) else []
    called = (function.name for node in nodes for function in pipelines.function_attributes(node))
    return any(can_replace(node.op) for node in nodes) or any(map(_draws, called))


def _stream(node: NodeDef, function: FunctionDef, within: tuple[str, ...]) -> object:
    """What it has in common with the ops that draw the same numbers, or None if none does.

    Stateful ops with the same seeds do so while they are called equally often for equally many, by which scripts flip
    an image and its mask alike. TensorFlow numbers the ops that have no seed from 0 in each function, so those in two
    loops have the same seeds by accident, and drift apart.
    """
    seeds = node.attr["seed"].i, node.attr["seed2"].i
    numbers = [unseeded.number(other) for other in function.node_def if can_replace(other.op)]
    numbered = all(numbers.count(number) == 1 for number in range(unseeded.number(node) + 1))
    return None if not any(seeds) or (_LOOP in within and numbered) else (seeds, node.op, within)


def _condition(node: NodeDef, function: FunctionDef) -> str:
    """Equal for two branches whose conditions are computed alike, and so hold for the same rows."""
    if not node.op.endswith(("If", "Case")):
        return _LOOP
    nodes = {other.name: other for other in function.node_def}

    @functools.cache
    def outline(reference: str) -> int:
        name, _, output = reference.partition(":")
        if name not in nodes:
            return zlib.crc32(name.encode())
        attributes = [value.SerializeToString(deterministic=True) for _, value in sorted(nodes[name].attr.items())]
        inputs = [outline(given) for given in nodes[name].input if not given.startswith("^")]
        return zlib.crc32(repr((nodes[name].op, output, attributes, inputs)).encode())

    return str(outline(node.input[0]))


def _handle(name: str) -> tf.Tensor:
    return tf.raw_ops.VarHandleOp(shared_name=name, dtype=tf.int64, shape=[])
