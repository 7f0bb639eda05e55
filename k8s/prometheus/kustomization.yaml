# A small Prometheus for a cluster that has none. It keeps its data in the pod.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: rerail-system
resources: [prometheus.yaml]
configMapGenerator:
  - {name: rerail-prometheus, files: [prometheus.yml, alerts.yml]}
