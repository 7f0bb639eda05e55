# Nothing can be pulled here, so conda-forge's Prometheus stands in for the image that k8s/prometheus names.
FROM python:3.11-slim
COPY prometheus /usr/local/bin/
ENTRYPOINT ["/usr/local/bin/prometheus"]
