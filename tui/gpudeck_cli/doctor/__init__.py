"""The checks of `gpudeck doctor`. None of them starts or changes anything."""
