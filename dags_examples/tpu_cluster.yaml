# A v6e-16 slice on GKE that starts when a job asks for it.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: training
spec:
  rayVersion: "2.61.0"
  enableInTreeAutoscaling: true
  authOptions:
    mode: token
  headGroupSpec:
    rayStartParams: {}
    template:
      spec:
        containers:
          - name: head
            image: YOUR_IMAGE
            envFrom: [{secretRef: {name: store-credentials}}]
            resources:
              limits: {cpu: 4, memory: 16Gi}
  workerGroupSpecs:
    - groupName: v6e-16
      replicas: 0     # slices
      minReplicas: 0
      maxReplicas: 1
      numOfHosts: 4   # the task's num_workers
      rayStartParams:
        resources: '"{\"accelerator_type:TPU-V6E\": 1}"'
      template:
        spec:
          nodeSelector:
            cloud.google.com/gke-tpu-accelerator: tpu-v6e-slice
            cloud.google.com/gke-tpu-topology: 4x4
          containers:
            - name: worker
              image: YOUR_IMAGE
              envFrom: [{secretRef: {name: store-credentials}}]
              resources:
                limits: {cpu: 24, memory: 160Gi, google.com/tpu: 4}
