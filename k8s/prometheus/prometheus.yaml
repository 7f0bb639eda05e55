apiVersion: v1
kind: ServiceAccount
metadata: {name: rerail-prometheus}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: rerail-prometheus}
rules: [{apiGroups: [""], resources: [pods], verbs: [list, watch]}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: rerail-prometheus}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: rerail-prometheus}
subjects: [{kind: ServiceAccount, name: rerail-prometheus, namespace: rerail-system}]
---
apiVersion: v1
kind: Service
metadata: {name: rerail-prometheus}
spec:
  selector: {app.kubernetes.io/name: rerail-prometheus}
  ports: [{name: web, port: 9090}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: rerail-prometheus}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: rerail-prometheus}
  template:
    metadata:
      labels: {app.kubernetes.io/name: rerail-prometheus}
    spec:
      serviceAccountName: rerail-prometheus
      securityContext: {runAsNonRoot: true, runAsUser: 65534, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: prometheus
          image: quay.io/prometheus/prometheus:v3.5.0
          args: [--config.file=/etc/prometheus/prometheus.yml, --storage.tsdb.path=/data]
          ports: [{name: web, containerPort: 9090}]
          readinessProbe: {httpGet: {path: /-/ready, port: web}, periodSeconds: 2}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: config, mountPath: /etc/prometheus}, {name: data, mountPath: /data}]
      volumes: [{name: config, configMap: {name: rerail-prometheus}}, {name: data, emptyDir: {}}]
