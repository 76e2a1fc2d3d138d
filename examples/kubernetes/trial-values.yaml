# Values for the chart `slipway`: nothing starts in the namespace shop until someone approves it.
specs:
  - kind: Check
    metadata: {name: sign-off}
    spec:
      external: {}
  - kind: Gate
    metadata: {name: shop}
    spec:
      namespaces: [shop]
      checks: [sign-off]
