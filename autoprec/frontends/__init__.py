"""The two ways in. Each gives the layers below a `Context` and its replayable steps."""
