"""Comparing lists of token ids, or texts."""


def common_length[Ids: (list[int], tuple[int, ...], str)](first: Ids, second: Ids) -> int:
    """Of the start that they share. It compares slices, which is far quicker than a loop over ids."""
    agree = 0
    most = min(len(first), len(second))
    if first[:most] == second[:most]:
        return most
    while most - agree > 1:
        middle = (agree + most) // 2
        if first[agree:middle] == second[agree:middle]:
            agree = middle
        else:
            most = middle
    return agree
