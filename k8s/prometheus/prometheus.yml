global: {scrape_interval: 5s, evaluation_interval: 15s}
rule_files: [alerts.yml]
scrape_configs:
  - job_name: rerail-workers
    kubernetes_sd_configs: [{role: pod, selectors: [{role: pod, label: rerail.dev/job}]}]
    relabel_configs:
      - {action: keep, source_labels: [__meta_kubernetes_pod_container_port_name], regex: metrics}
      - {action: keep, source_labels: [__meta_kubernetes_pod_phase], regex: Running}
      - {target_label: namespace, source_labels: [__meta_kubernetes_namespace]}
      - {target_label: training_job, source_labels: [__meta_kubernetes_pod_label_rerail_dev_job]}
      - {target_label: rank, source_labels: [__meta_kubernetes_pod_label_rerail_dev_rank]}
      - {target_label: pod, source_labels: [__meta_kubernetes_pod_name]}
  - job_name: rerail-controller
    kubernetes_sd_configs: [{role: pod, selectors: [{role: pod, label: app.kubernetes.io/name=rerail-controller}]}]
    relabel_configs:
      - {action: keep, source_labels: [__meta_kubernetes_pod_container_port_name], regex: metrics}
      - {action: keep, source_labels: [__meta_kubernetes_pod_phase], regex: Running}
      - {target_label: pod, source_labels: [__meta_kubernetes_pod_name]}
