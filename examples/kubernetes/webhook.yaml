# The webhooks that add the scheduling gate and judge updates. They need a Service in front of every replica of
#
#   slipway agent scheduler --webhook-listen 0.0.0.0:8443 \
#     --webhook-cert-file tls.crt --webhook-key-file tls.key
#
# and a certificate for slipway-webhook.kube-system.svc.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: slipway
  labels:
    # Lets `slipway bypass` suspend it. The value is the agent's --namespace.
    slipway.dev/bypassable: kube-system
webhooks:
  - name: gate.slipway.dev
    admissionReviewVersions: [v1]
    sideEffects: None
    # Never label the namespace of the agent or the server: their pods could not be recreated
    # while the agent is down.
    failurePolicy: Fail
    # A later webhook may change the labels or images that the verdict depends on.
    reinvocationPolicy: IfNeeded
    timeoutSeconds: 5
    namespaceSelector: &labelled
      matchLabels:
        slipway.dev/gate: enabled
    rules:
      - operations: [CREATE]
        apiGroups: [""]
        apiVersions: [v1]
        resources: [pods]
    clientConfig: &agent
      # Add caBundle here: the certificate's CA, as base64 of its PEM.
      service:
        namespace: kube-system
        name: slipway-webhook
        port: 8443
        path: /mutate
  - name: images.slipway.dev
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    reinvocationPolicy: IfNeeded
    timeoutSeconds: 5
    namespaceSelector: *labelled
    rules:
      - operations: [UPDATE]
        apiGroups: [""]
        apiVersions: [v1]
        resources: [pods]
    # Other updates of a pod must not depend on the agent.
    matchConditions:
      - name: image-changes
        expression: >-
          object.spec.containers.map(c, c.image) != oldObject.spec.containers.map(c, c.image)
          || object.spec.?initContainers.orValue([]).map(c, c.image) != oldObject.spec.?initContainers.orValue([]).map(c, c.image)
    clientConfig: *agent
  - name: rollouts.slipway.dev
    admissionReviewVersions: [v1]
    sideEffects: None
    # Scaling and rollbacks go on while the agent is down.
    failurePolicy: Ignore
    reinvocationPolicy: IfNeeded
    timeoutSeconds: 5
    namespaceSelector: *labelled
    rules:
      - operations: [UPDATE]
        apiGroups: [apps]
        apiVersions: [v1]
        resources: [deployments, statefulsets, daemonsets]
    clientConfig: *agent
