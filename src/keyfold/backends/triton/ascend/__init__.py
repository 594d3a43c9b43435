"""Plans and kernels for Huawei's Ascend chips.

Their compiler honours a mask only if it is a scalar, or a range that ends at a scalar. A load under a mask of
loaded data reads every address, and such a store locks all cores while it rewrites its whole tile. So the
kernels here decide by scalar branches, and never form an address outside an array. What a reduction, an index
or a type means is still the portable back end's `combine`, `keys` and `views`.
"""
