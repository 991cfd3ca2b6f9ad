# Two instances of Dripgate for Envoy or Istio. Build the image from the Dockerfile, name it below, and
# make the secret:
#
#   kubectl create secret generic dripgate --from-literal=token="$(openssl rand -hex 32)" \
#     --from-literal=redis-url=redis://cache:6379
#
# The tests run its command, files and probes as a plain process. They run no cluster.

apiVersion: v1
kind: ConfigMap
metadata: {name: dripgate-rules, namespace: default}
data:
  limits.toml: |
    # For descriptors that begin with rule=posts.
    [[rule]]
    name = "posts"
    limits.minute = { rate = "5/min", algorithm = "sliding-log" }
    instances = 2
---
apiVersion: v1
kind: ConfigMap
metadata: {name: dripgate-envoy, namespace: default}
data:
  shop.yaml: |
    domain: shop
    descriptors:
      - key: remote_address
        rate_limit: {unit: minute, requests_per_unit: 100}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: dripgate, namespace: default}
spec:
  replicas: 2
  selector:
    matchLabels: {app: dripgate}
  template:
    metadata:
      labels: {app: dripgate}
    spec:
      automountServiceAccountToken: false
      # Over the drain's delay and its 25 s together.
      terminationGracePeriodSeconds: 35
      containers:
        - name: dripgate
          image: dripgate:local
          command: [dripgate]
          args:
            - serve
            - /etc/dripgate/rules/limits.toml
            - --control=:8081
            - --envoy-listen=:8082
            - --envoy-config=/etc/dripgate/envoy
            # The network policy below stands in for a token.
            - --envoy-no-token
            - --envoy-instances=2
            - --drain-delay=5s
            - --log-format=json
          env:
            - name: DRIPGATE_TOKEN
              valueFrom: {secretKeyRef: {name: dripgate, key: token}}
            - name: REDIS_URL
              valueFrom: {secretKeyRef: {name: dripgate, key: redis-url}}
          ports:
            - {name: http-control, containerPort: 8081}
            - {name: grpc, containerPort: 8082}
          livenessProbe:
            httpGet: {path: /healthz, port: 8081}
          readinessProbe:
            grpc: {port: 8082}
            periodSeconds: 2
          resources:
            requests: {cpu: 250m, memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          # Whole directories: a file that is mounted by subPath never changes, and so never reloads.
          volumeMounts:
            - {name: rules, mountPath: /etc/dripgate/rules}
            - {name: envoy, mountPath: /etc/dripgate/envoy}
      volumes:
        - {name: rules, configMap: {name: dripgate-rules}}
        - {name: envoy, configMap: {name: dripgate-envoy}}
---
apiVersion: v1
kind: Service
metadata: {name: dripgate, namespace: default}
spec:
  selector: {app: dripgate}
  ports:
    - {name: http-control, port: 8081}
    # Istio speaks HTTP/2 to a port of this name.
    - {name: grpc, port: 8082}
---
# Only Istio's gateways reach the port that has no token. If your network plugin enforces no policies, remove
# --envoy-no-token and have Envoy send the token.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: dripgate, namespace: default}
spec:
  podSelector:
    matchLabels: {app: dripgate}
  ingress:
    - ports: [{port: 8081}]
    - ports: [{port: 8082}]
      from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: istio-system}
