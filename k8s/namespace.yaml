apiVersion: v1
kind: Namespace
metadata:
  name: rerail-system
  labels: {pod-security.kubernetes.io/enforce: restricted}
