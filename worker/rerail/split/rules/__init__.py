"""The rules, in one file for each family of ops. Importing this package fills the table."""

from rerail.split.rules import (  # noqa: F401
    cudnn,
    draws,
    elementwise,
    images,
    indexing,
    lists,
    products,
    reductions,
    reshaping,
    sequences,
    slicing,
)
