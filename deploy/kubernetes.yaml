# Two replicas of the image of deploy/Dockerfile. See docs/operations.md. Before applying it:
# - set the image's name, in both places, and the resources;
# - make the claim static-dist-data, for a volume with `index` and `model` that user 10001 can read;
# - kubectl create secret generic static-dist --from-file=token
apiVersion: apps/v1
kind: Deployment
metadata:
  name: static-dist
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app: static-dist}
  template:
    metadata:
      labels: {app: static-dist}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 40 # the pause before the stop, --stop_timeout, and some to spare
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # The image cannot be written to, and the server adds to its cache when an index outgrows its room.
        - name: cache
          image: static-dist
          imagePullPolicy: IfNotPresent
          command: [cp, -R, /cache/., /writable]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /writable}
      containers:
        - name: server
          image: static-dist
          imagePullPolicy: IfNotPresent
          ports:
            - {name: http, containerPort: 8000}
          resources: # while a change is taken up, it holds two indexes and two models
            requests: {cpu: "2", memory: 8Gi}
            limits: {memory: 8Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          startupProbe: # allows ten minutes to load and compile
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop: # until the Service has stopped sending requests here
              exec: {command: [sleep, "5"]}
          volumeMounts:
            - {name: data, mountPath: /data, readOnly: true}
            - {name: token, mountPath: /run/secrets/static-dist, readOnly: true}
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: static-dist-data, readOnly: true}
        - name: token
          secret: {secretName: static-dist}
        - name: cache
          emptyDir: {}
        - name: tmp
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: static-dist
spec:
  selector: {app: static-dist}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: static-dist
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: static-dist}
