# The job waits for its claim: `kubectl apply -f k8s/example/claim.yaml`.
# That is not listed here, so that `kubectl delete -k` leaves it, with every run that it holds.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [digits.yaml]
