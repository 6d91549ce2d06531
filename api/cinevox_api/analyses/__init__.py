"""One module per `JobKind`. Its `HANDLER` plans the job and describes the result."""
