"""Recording a pass of code that autoprec did not write, so that it can be made again."""
