# Two sites on one base. Each site's directory links to this one, so it is whole by itself:
#
#   evenkeel certs generate examples/two-sites/north
#   evenkeel site render --explain examples/two-sites/north
#   evenkeel site deploy examples/two-sites/north
schema: deckhand/LayeringPolicy/v1
metadata: {schema: metadata/Control/v1, name: layers}
data:
  layerOrder: [base, site]
