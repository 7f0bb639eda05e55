apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../../k8s/prometheus]
images: [{name: quay.io/prometheus/prometheus, newName: rerail-test-prometheus, newTag: dev}]
patches:
  - target: {kind: Deployment}
    patch: '[{"op": "add", "path": "/spec/template/spec/nodeName", "value": "node1"}]' # tests stop the other one
