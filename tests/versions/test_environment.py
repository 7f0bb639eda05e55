"""The environment that the other tests here run in is one that a user could have."""

from importlib import metadata

from rerail.agent import frameworks


def test_there_is_one_tensorflow_with_its_own_keras_2_and_rerail_admits_it():
    (name,) = set(metadata.packages_distributions()["tensorflow"])
    assert frameworks.installed(frameworks.TENSORFLOWS).version == metadata.version(name)
    assert frameworks.series(metadata.version("tf-keras")) == frameworks.series(metadata.version(name))
    assert frameworks.problem() is None
