"""Data and targets are an array, or a list of them for a net with several inputs or outputs."""


def lone(items):
    return items if len(items) > 1 else items[0]


def several(item):
    return item if isinstance(item, list) else [item]


def each(function, *items):
    return (
        [each(function, *x) for x in zip(*items, strict=True)]
        if isinstance(items[0], list | tuple)
        else function(*items)
    )
