"""Each rule that can cut an op does cut it, and gives what the whole op gives, also in a slice without rows."""

import functools
import os
import subprocess
import sys

import pytest
import tensorflow as tf
from tensorflow.python.util import _pywrap_util_port

from rerail.split.graph import SUM_TO, Graph
from rerail.split.rules import elementwise
from rerail.split.rules.table import RULES
from rerail.split.schedule import Phase
from tests.split.comparing import ROWS, assert_divided, compare, gathered_for, integers, normal, trace, uniform

raw = tf.raw_ops
CUBES, IMAGES, VOLUMES = uniform(ROWS, ROWS, 4), uniform(ROWS, 4, 4, 3), uniform(ROWS, 3, 3, 3, 2)
LABELS = integers(4, ROWS, ROWS)
SEED = [1, 2]

ONLY_SHAPES = """Const Range RandomUniform RandomUniformInt RandomStandardNormal TruncatedNormal
StatelessTruncatedNormalV2 SparseToDense SparseTensorDenseMatMul RaggedTensorToTensor OptionalNone"""
"""The ops whose rules cut nothing."""
CASES = {}


def cuts(ops, batch):
    def enter(function):
        CASES[ops] = function, batch
        return function

    return enter


def with_gradients(function, *weights):
    """The results, and the gradients of a sum in which each of their elements counts differently."""

    def differentiated(rows):
        constants = [tf.constant(weight) for weight in weights]
        with tf.GradientTape() as tape:
            tape.watch([rows, *constants])
            results = function(rows, *constants)
            total = tf.add_n([tf.reduce_sum(tf.sin(result)) for result in results])
        return results, list(map(tf.convert_to_tensor, tape.gradient(total, [rows, *constants])))

    return differentiated


def differentiates(ops, batch, *weights):
    return lambda function: cuts(ops, batch)(with_gradients(function, *weights))


def applied(name, numbers):
    """An elementwise op, on arguments of the first type that it takes."""
    op, text = getattr(raw, name), tf.as_string(tf.cast(numbers * 50, "int32"))
    required = {
        "Bucketize": {"boundaries": [0.3, 0.6]},
        "Cast": {"DstT": tf.float64},
        "StaticRegexReplace": {"pattern": "1", "rewrite": "x"},
        "StringToHashBucketFast": {"num_buckets": 7},
        "StringToHashBucketStrong": {"num_buckets": 7, "key": SEED},
    }.get(name, {})
    definition = tf.Graph().op_def_for_type(name)
    if "String" in name.removeprefix("AsString") or "Regex" in name:
        given = text
    elif name.startswith("Logical"):
        given = numbers > 0.5
    elif name.startswith(("Bitwise", "Invert", "TruncateDiv")) or name.endswith("Shift"):
        given = tf.cast(numbers * 5 + 1, "int32")
    elif name in ("Angle", "ComplexAbs", "Conj", "Imag", "Real"):
        given = tf.complex(numbers, 1 - numbers)
    else:
        given = numbers + (name == "Acosh")
    other = given[:, :1] if name in elementwise.BROADCASTING.split() else given[:, ::-1]
    arguments = {
        slot.name: [given, other] if slot.number_attr else (given, other, given)[place]
        for place, slot in enumerate(definition.input_arg)
    }
    if name == "SelectV2":
        arguments["condition"] = given[:, ::-1] > 0.5
    return op(**arguments, **required)


for family in (elementwise.UNARY, elementwise.BROADCASTING, elementwise.OF_ONE_SHAPE):
    cuts(family, CUBES)(lambda rows, family=family: [applied(name, rows) for name in family.split()])


@differentiates("Select EnsureShape BiasAdd BiasAddGrad Fill Empty BroadcastTo Tile", CUBES, normal(4))
def _broadcasts(rows, bias):
    count = tf.shape(rows)[0]
    return [
        tf.compat.v1.where(rows[:, 0, 0] > 0.5, rows, -rows),
        tf.nn.bias_add(tf.ensure_shape(rows, [None, ROWS, 4]), bias) + tf.fill([count, 1, 4], 2.0),
        rows * tf.tile(tf.ones([1, 2, 1]), [count, 3, 1]) * tf.broadcast_to(bias, tf.shape(rows)),
        tf.tile(rows + raw.Empty(shape=tf.shape(rows), dtype=tf.float32, init=True), [1, 2, 1]),
    ]


@cuts("Sum Mean Max Min Any All Prod EuclideanNorm ArgMax ArgMin L2Loss Bitcast", CUBES - 2)
def _reductions(rows):
    over_rows = [
        reduce(rows, axes)
        for reduce in (tf.reduce_sum, tf.reduce_mean, tf.reduce_max, tf.reduce_min)
        for axes in (0, (0, 2), 1)
    ]
    truths = [reduce(rows > -1.2, axis, keepdims=True) for reduce in (tf.reduce_any, tf.reduce_all) for axis in (0, -1)]
    in_rows = [reduce(rows, 1) for reduce in (tf.reduce_prod, tf.math.reduce_euclidean_norm, tf.argmax, tf.argmin)]
    return over_rows, truths, in_rows, tf.nn.l2_loss(rows), tf.bitcast(rows, tf.int32)


@cuts(
    "Softmax LogSoftmax Cumsum Cumprod CumulativeLogsumexp ReverseV2 TopKV2 InTopKV2 OneHot Roll ReverseSequence",
    (CUBES, LABELS),
)
def _along_an_axis(batch):
    rows, labels = batch
    return [
        *(function(rows, axis=1) for function in (tf.nn.softmax, tf.nn.log_softmax, tf.cumsum, tf.math.cumprod)),
        *(tf.math.cumulative_logsumexp(rows, 2), tf.reverse(rows, [1]), tf.roll(rows, 1, 1), *tf.math.top_k(rows, 2)),
        *(tf.math.in_top_k(labels[:, 0], rows[:, 0], 2), tf.one_hot(labels, 4, axis=0), tf.one_hot(labels, 4)),
        tf.reverse_sequence(tf.transpose(rows, [1, 0, 2]), labels[:, 0], seq_axis=0, batch_axis=1),
    ]


@differentiates("SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits", CUBES)
def _cross_entropies(rows):
    return [
        tf.nn.softmax_cross_entropy_with_logits(tf.nn.softmax(rows * 2), rows),
        tf.nn.sparse_softmax_cross_entropy_with_logits(tf.argmin(rows, -1), rows),
    ]


@differentiates(
    "MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3 Einsum MatrixBandPart MatrixInverse MatrixSolve Cholesky",
    CUBES,
    normal(4, ROWS),
)
def _products(rows, weight):
    square = tf.matmul(rows, rows, transpose_a=True) + 3 * tf.eye(4)
    return [
        tf.matmul(weight, rows[:, 0], transpose_a=True, transpose_b=True),
        raw.BatchMatMul(x=rows, y=rows, adj_y=True),
        raw.BatchMatMulV3(x=rows, y=weight, Tout=tf.float32),
        tf.einsum("...a,ab->b...", rows, weight),
        tf.linalg.solve(square, square[..., :1] ** 2),
        tf.einsum("abc,adc->bd", rows, rows),
        *(tf.linalg.band_part(rows, 1, 0), tf.linalg.inv(square), tf.linalg.cholesky(square)),
    ]


@differentiates("MatrixTriangularSolve", CUBES, uniform(4, 4))
def _triangular_systems(rows, weight):
    """Each row has its own matrix, or all share one, or the rows are the columns of one right-hand side."""
    own, shared = rows[:, :4] + 2 * tf.eye(4), weight + 2 * tf.eye(4)
    return [
        tf.linalg.triangular_solve(own, rows[:, 2:, :3]),
        tf.linalg.triangular_solve(own, weight, lower=False, adjoint=True),
        tf.linalg.triangular_solve(shared, rows[:, 2:]),
        tf.linalg.triangular_solve(shared[None], rows[:, 2:]),
        tf.linalg.triangular_solve(shared, tf.transpose(rows[:, 0])),
    ]


@differentiates("MatrixDiagV3 MatrixDiagPartV3 MatrixSetDiagV3", CUBES)
def _diagonals(rows):
    """A band of diagonals has one axis more than a single one."""
    band = tf.linalg.diag_part(rows, k=(-1, 1))
    return [
        *(tf.linalg.diag(rows[:, 0]), tf.linalg.diag(rows, k=(1, 1)), tf.linalg.diag(band, k=(-1, 1), num_rows=5)),
        *(band, tf.linalg.diag_part(rows), tf.linalg.diag_part(rows, k=-3)),
        *(tf.linalg.set_diag(rows, rows[:, 0] ** 2), tf.linalg.set_diag(rows, rows[:, 1, 1:], k=1)),
    ]


@differentiates("Reshape ExpandDims Squeeze Transpose Pack Unpack", CUBES)
def _reshapes(rows):
    flat = tf.reshape(rows, [-1, 2])
    return [
        flat,
        tf.reshape(flat, [-1, 8, 3]),
        tf.squeeze(rows[:, :1], 1),
        tf.expand_dims(rows, 0),
        tf.stack([rows, -rows]),
        *tf.unstack(tf.transpose(rows)),
    ]


@differentiates("ConcatV2 Split SplitV Pad PadV2 MirrorPad MirrorPadGrad Slice StridedSlice StridedSliceGrad", CUBES)
def _slices(rows):
    paddings = [[0, 0], [1, 2], [0, 1]]
    return [
        *(tf.concat([rows, -rows], 1), *tf.split(rows, 2, 1), *tf.split(rows, [1, -1], 2)),
        *(tf.pad(rows, paddings), tf.pad(rows, paddings, constant_values=2), tf.pad(rows, paddings, "REFLECT")),
        *(tf.slice(rows, [0, 1, 0], [-1, 2, -1]), rows[None, ..., 1], rows[:, ::-2, None], tf.transpose(rows)[1, 2:]),
    ]


@differentiates(
    "Conv2D Conv2DBackpropInput Conv2DBackpropFilter DepthwiseConv2dNative DepthwiseConv2dNativeBackpropInput "
    "DepthwiseConv2dNativeBackpropFilter MaxPool MaxPoolGrad AvgPool AvgPoolGrad",
    IMAGES,
    normal(2, 2, 3, 2),
)
def _convolutions(images, kernel):
    convolved = [tf.nn.conv2d(images, kernel, 2, "SAME"), tf.nn.depthwise_conv2d(images, kernel, [1] * 4, "VALID")]
    return [*convolved, tf.nn.max_pool2d(images, 2, 1, "SAME"), tf.nn.avg_pool2d(images, 2, 2, "VALID")]


@differentiates("SpaceToBatchND BatchToSpaceND", IMAGES, normal(2, 2, 3, 2))
def _dilated_convolutions(images, kernel):
    return [
        tf.nn.convolution(images, kernel, padding="SAME", dilations=2),
        tf.nn.convolution(images[:, 0], kernel[0], padding="VALID", dilations=3),
    ]


@differentiates(
    "Conv3D Conv3DBackpropInputV2 Conv3DBackpropFilterV2 MaxPool3D MaxPool3DGrad AvgPool3D AvgPool3DGrad",
    VOLUMES,
    normal(2, 2, 2, 2, 1),
)
def _volumes(volumes, kernel):
    return [
        tf.nn.conv3d(volumes, kernel, [1] * 5, "SAME"),
        tf.nn.max_pool3d(volumes, 2, 1, "SAME"),
        tf.nn.avg_pool3d(volumes, 2, 1, "VALID"),
    ]


@differentiates(
    "ResizeBilinear ResizeBilinearGrad ResizeBicubic ResizeBicubicGrad ResizeNearestNeighbor ResizeNearestNeighborGrad "
    "ScaleAndTranslate ScaleAndTranslateGrad DepthToSpace SpaceToDepth",
    IMAGES,
)
def _resizing(images):
    resized = [tf.image.resize(images, (3, 6), method) for method in ("bilinear", "bicubic", "nearest", "lanczos3")]
    return [*resized, tf.nn.space_to_depth(images, 2)]


@cuts(
    "ResizeArea ExtractImagePatches AdjustContrastv2 AdjustHue AdjustSaturation RGBToHSV HSVToRGB LRN "
    "ImageProjectiveTransformV3",
    IMAGES,
)
def _retouching(images):
    transforms = tf.reshape(images, [-1, 48])[:, :8]
    return [
        tf.image.resize(images, (3, 3), "area"),
        tf.image.extract_patches(images, [1, 2, 2, 1], [1] * 4, [1] * 4, "VALID"),
        *(
            adjust(images, 0.3)
            for adjust in (tf.image.adjust_contrast, tf.image.adjust_hue, tf.image.adjust_saturation)
        ),
        *(tf.image.rgb_to_hsv(images), tf.image.hsv_to_rgb(images), tf.nn.lrn(images)),
        *(
            raw.ImageProjectiveTransformV3(
                images=images, transforms=given, output_shape=[3, 3], fill_value=0.0, interpolation="BILINEAR"
            )
            for given in (transforms, uniform(1, 8))
        ),
    ]


@functools.cache
def resources():
    with tf.init_scope():
        return tf.Variable(normal(4, ROWS)), tf.lookup.StaticHashTable(
            tf.lookup.KeyValueTensorInitializer([1, 2], [5, 7]), -1
        )


@cuts("GatherV2 GatherNd ResourceGather LookupTableFindV2 UnsortedSegmentSum ScatterNd DenseBincount", (CUBES, LABELS))
def _indexing(batch):
    (rows, labels), (variable, table) = batch, resources()
    return [
        *(
            tf.gather(rows, labels, batch_dims=1),
            tf.gather(rows, [3, 0], axis=2),
            tf.gather(normal(2, 4), labels, axis=1),
        ),
        *(tf.gather_nd(normal(4, 4, 2), labels[:, :2]), tf.gather(variable, labels), table.lookup(labels)),
        *(
            tf.math.unsorted_segment_sum(rows, labels, 4),
            tf.math.unsorted_segment_sum(tf.transpose(rows), [0, 1, 0, 1], 2),
        ),
        *(
            tf.scatter_nd(labels[..., None], rows, [4, 4]),
            raw.DenseBincount(input=labels, size=4, weights=rows[..., 0]),
        ),
    ]


@cuts("TensorScatterUpdate TensorScatterAdd TensorScatterMax TensorScatterMin", CUBES)
def _scatters(rows):
    table = tf.transpose(rows)
    ops = (raw.TensorScatterUpdate, raw.TensorScatterAdd, raw.TensorScatterMax, raw.TensorScatterMin)
    return [op(tensor=table, indices=[[2], [0]], updates=table[1:3]) for op in ops]


@cuts("FFT IFFT RFFT IRFFT", CUBES)
def _transforms(rows):
    spectrum = tf.signal.rfft(rows)
    return [tf.signal.fft(spectrum), tf.signal.ifft(spectrum), tf.signal.irfft(spectrum)]


@differentiates("FFT2D IFFT2D", CUBES)
def _transforms_2d(rows):
    """As FNet mixes its tokens. The inverse is the gradient."""
    return [tf.math.real(tf.signal.fft2d(tf.complex(rows, tf.zeros_like(rows))))]


@differentiates("RFFT2D IRFFT2D", CUBES)
def _real_transforms_2d(rows):
    """As a Fourier neural operator filters its input."""
    spectrum = tf.signal.rfft2d(rows)
    return [tf.math.imag(spectrum), tf.signal.irfft2d(spectrum * spectrum) / 100]


@cuts("StatelessRandomUniformV2 StatelessRandomNormalV2 StatelessRandomUniformIntV2", CUBES)
def _draws(rows):
    shape, first = [tf.shape(rows)[0], 3], rows[:, 0, :3]
    drawn = [tf.random.stateless_uniform(shape, SEED), tf.random.stateless_normal(shape, SEED)]
    return [
        first + tf.cast(numbers, "float32")
        for numbers in (*drawn, tf.random.stateless_uniform(shape, SEED, 0, 9, "int32"))
    ]


@differentiates(
    "EmptyTensorList TensorListReserve TensorListFromTensor TensorListPushBack TensorListSetItem TensorListGetItem "
    "TensorListPopBack TensorListStack TensorListLength",
    CUBES,
    normal(4, 4),
)
def _loops(rows, weight):
    states = tf.scan(lambda state, step: tf.tanh(state @ weight + step), tf.transpose(rows, [1, 0, 2]), rows[:, 0])
    return [states, tf.TensorArray(tf.float32, 2, element_shape=[None, 4]).write(0, rows[:, 1]).read(0)]


@differentiates("OptionalFromValue OptionalGetValue", CUBES, normal(4))
def _branches(rows, weight):
    return [tf.cond(weight[0] * sign > 0, lambda: tf.exp(rows * weight) * rows, lambda: -rows) for sign in (1, -1)]


def ops_for_each_slice(graph):
    for node in graph.nodes:
        if node.per_slice:
            yield from (node.op, node.origin.op)
        for callee in node.callees.values():
            yield from ops_for_each_slice(callee) if isinstance(callee, Graph) else ()


@pytest.mark.parametrize("open_axes", [(0,), pytest.param((), marks=pytest.mark.long)], ids=["open", "fixed"])
@pytest.mark.parametrize("ops", CASES, ids=lambda ops: ops.split()[0])
def test_the_ops_are_cut(ops, open_axes):
    function, batch = CASES[ops]
    plan = compare(trace(function, batch, open_axes), batch)
    assert_divided(plan, rounds=2)
    phases = [stage for stage in plan.stages if isinstance(stage, Phase)]
    assert set(ops.split()) - {op for phase in phases for op in ops_for_each_slice(phase.graph)} == set()


@pytest.mark.parametrize("open_axes", [(0,), ()])
@pytest.mark.parametrize("rows_first", [True, False])
def test_the_gradient_of_a_gather_for_each_row_is_cut_only_where_the_rows_come_first(open_axes, rows_first):
    def function(batch):
        rows, labels = batch if rows_first else map(tf.transpose, batch)
        with tf.GradientTape() as tape:
            tape.watch(rows)
            loss = tf.reduce_sum(tf.sin(tf.gather(rows, labels, batch_dims=1)))
        return tf.reduce_sum(tape.gradient(loss, rows) * rows)

    batch = normal(ROWS, 5), integers(5, ROWS, 5)
    plan = compare(trace(function, batch, open_axes), batch)
    assert bool(plan.gathers) != rows_first


@pytest.mark.parametrize("open_axes", [(0,), ()])
@pytest.mark.parametrize(
    "function",
    [
        lambda rows: tf.signal.irfft2d(tf.signal.rfft2d(rows)),
        lambda rows: tf.linalg.triangular_solve(rows + 2 * tf.eye(ROWS), rows),
        lambda rows: tf.linalg.diag(rows[:, 0]),
        lambda rows: tf.linalg.diag(tf.ensure_shape(rows, [ROWS, ROWS]), k=(-2, 3)),
        lambda rows: tf.linalg.diag_part(rows, k=(-2, 3)),
        lambda rows: tf.linalg.set_diag(rows, rows[:, 0]),
    ],
    ids=["transform", "solve", "diagonal", "band", "part", "set"],
)
def test_a_matrix_that_spans_the_rows_is_made_whole(function, open_axes):
    batch = uniform(ROWS, ROWS)
    assert gathered_for(compare(trace(function, batch, open_axes), batch))


def test_a_band_of_diagonals_is_set_in_each_slice():
    """TensorFlow can trace this only for a fixed number of rows."""
    function = with_gradients(lambda rows: [tf.linalg.set_diag(rows, rows[:, :3] ** 2, k=(-1, 1))])
    assert_divided(compare(trace(function, CUBES, ()), CUBES))


def test_diagonals_whose_offset_is_found_at_run_time_are_made_whole():
    def function(rows):
        offset = tf.cast(tf.reduce_max(rows) > 0, tf.int32)
        diagonals = tf.linalg.diag_part(rows, k=offset)
        return tf.linalg.diag(tf.ensure_shape(diagonals, [None, 3]), k=offset)

    assert "MatrixDiagPartV3" in gathered_for(compare(trace(function, CUBES), CUBES))


def test_blocks_that_meet_another_op_than_a_convolution_are_made_whole():
    def function(images):
        blocks = tf.space_to_batch(images, [2, 2], [[0, 0], [0, 0]])
        return tf.batch_to_space(blocks + tf.repeat(images[:, :2, :2], 4, 0), [2, 2], [[0, 0], [0, 0]])

    assert "SpaceToBatchND" in gathered_for(compare(trace(function, IMAGES), IMAGES))


def test_a_convolution_and_a_pooling_are_cut_inside_a_branch():
    def function(images, kernel):
        def pooled():
            return tf.nn.max_pool2d(tf.nn.relu(tf.nn.conv2d(images, kernel, 1, "VALID") + 1), 2, 1, "VALID")

        return [tf.cond(kernel[0, 0, 0, 0] > -9, pooled, lambda: images[:, :2, :2, :2])]

    assert_divided(compare(trace(with_gradients(function, normal(2, 2, 3, 2)), IMAGES), IMAGES))


def test_images_are_cut_under_the_other_choice_of_kernels():
    """Whether TensorFlow uses oneDNN's depends on the processor, and is settled at its import."""
    other = {"TF_ENABLE_ONEDNN_OPTS": str(int(not _pywrap_util_port.IsMklEnabled()))}
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "Conv2D or Conv3D or inside_a_branch"]
    done = subprocess.run(command, env=os.environ | other, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "3 passed" in done.stdout


def test_every_rule_has_a_case():
    """The op that undoes a broadcast has its cases in `test_shapes.py`, and cuDNN's have theirs in `test_cudnn.py`."""
    cudnn = "CudnnRNN CudnnRNNV3 CudnnRNNBackprop CudnnRNNBackpropV3"
    assert {op for ops in (*CASES, ONLY_SHAPES, SUM_TO, cudnn) for op in ops.split()} == set(RULES)
