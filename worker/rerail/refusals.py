"""What rerail cannot run at all, for whichever part meets it first."""

import shlex

BACKEND_VARIABLE = "KERAS_BACKEND"


def other_backend(name: str | None) -> str | None:
    if name in (None, "", "tensorflow"):
        return None
    return (
        f"{BACKEND_VARIABLE} is {name!r}, and rerail trains only on TensorFlow: remove that setting, or set it to "
        "tensorflow. A model of Keras's own layers and keras.ops needs no other change"
    )


def notebook(script: str | None) -> str | None:
    if not (script or "").lower().endswith(".ipynb"):
        return None
    command = shlex.join(["jupyter", "nbconvert", "--to", "script", script or ""])
    return f"{script} is a notebook: make a script of it with `{command}`, remove its % and ! lines, and run that"
