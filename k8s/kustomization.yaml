# The controller. First run `kubectl apply -f k8s/namespace.yaml -f k8s/crd.yaml`.
# Those two are not listed here, so that `kubectl delete -k` leaves them: every job would go with the CRD, and the key
# from which the jobs' tokens derive would go with the namespace.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [rbac.yaml, user-roles.yaml, controller.yaml]
