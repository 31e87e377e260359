# Each pod is one VM, whose home has the pod's name. The Secret vmm-store has the AWS variables.
apiVersion: v1
kind: Service
metadata:
  name: db
spec:
  clusterIP: None
  selector: {app: db}
  ports:
    - {name: redis, port: 6379}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: db
spec:
  serviceName: db
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: db}
  template:
    metadata:
      labels: {app: db}
    spec:
      # Time to park.
      terminationGracePeriodSeconds: 300
      containers:
        - name: vmm
          image: registry.example/vmm  # see Containerfile
          args:
            - run
            - --name=vm
            - --home=s3://BUCKET/vms/$(POD_NAME)
            - --advertise=$(POD_IP)
            - --save-every=1m
            - --image=docker://docker.io/library/redis
            - --memory=1G
            - --publish=0.0.0.0:6379:6379
            - --log-format=json
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: XDG_CACHE_HOME, value: /var/lib/vmm/cache}
            - {name: XDG_DATA_HOME, value: /var/lib/vmm/data}
          envFrom:
            - secretRef: {name: vmm-store}
          ports:
            - {name: redis, containerPort: 6379}
          # For /dev/kvm, userfaultfd, and passt's namespaces.
          securityContext: {privileged: true}
          resources:
            requests: {cpu: "1", memory: 1536Mi}
            limits: {memory: 1536Mi}
          volumeMounts:
            - {name: scratch, mountPath: /var/lib/vmm}
          startupProbe:
            exec: {command: [vmm, stats, vm]}
            periodSeconds: 2
            failureThreshold: 300
          readinessProbe:
            exec: {command: [vmm, exec, vm, --, redis-cli, ping]}
            timeoutSeconds: 5
          # It asks the monitor, not the guest, which rightly stands still while the store is away.
          livenessProbe:
            exec: {command: [vmm, stats, vm]}
            timeoutSeconds: 10
            failureThreshold: 6
      volumes:
        - {name: scratch, emptyDir: {}}
