from corelane.dataflow import ir
from corelane.dataflow.frontend.builder import Names


def unpanelled(body: ir.Body, names: Names) -> ir.Body:
    return body
