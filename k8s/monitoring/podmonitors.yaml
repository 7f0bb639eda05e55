# For the Prometheus Operator. They give the same labels as k8s/prometheus/prometheus.yml.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {name: rerail-workers, namespace: rerail-system}
spec:
  namespaceSelector: {any: true}
  selector:
    matchExpressions: [{key: rerail.dev/job, operator: Exists}]
  podMetricsEndpoints:
    - port: metrics
      relabelings:
        - {targetLabel: training_job, sourceLabels: [__meta_kubernetes_pod_label_rerail_dev_job]}
        - {targetLabel: rank, sourceLabels: [__meta_kubernetes_pod_label_rerail_dev_rank]}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {name: rerail-controller, namespace: rerail-system}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: rerail-controller}
  podMetricsEndpoints:
    - {port: metrics, honorLabels: true} # `namespace` is the job's, not the controller's
