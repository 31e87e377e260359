openapi: 3.0.3
info:
  title: vmm control API
  version: 0.2.0
  license: {name: MIT}
  description: >-
    HTTP/1.1 on a monitor's Unix socket. Routes tagged firecracker take Firecracker's bodies; those
    tagged vmm are additions. In a request, null counts as absent and an unknown field is an error.
    Answers may gain fields. `x-when` says whether a route is for before or after the VM has
    started. A field marked `x-refused` is Firecracker's, and is accepted only when it is false,
    empty or "None".
x-refused-paths: [/pmem, /hotplug, /balloon/hinting]
tags: [{name: firecracker}, {name: vmm}]
servers: [{url: /}]
security: []

paths:
  /:
    get:
      operationId: describeInstance
      summary: The VM's id and state
      tags: [firecracker]
      responses:
        '200': {description: OK, content: {application/json: {schema: {$ref: '#/components/schemas/InstanceInfo'}}}}
        '400': {$ref: '#/components/responses/Fault'}
  /version:
    get:
      operationId: getVersion
      summary: The versions of vmm and of the Firecracker API that it follows
      tags: [firecracker]
      responses:
        '200': {description: OK, content: {application/json: {schema: {$ref: '#/components/schemas/Version'}}}}
        '400': {$ref: '#/components/responses/Fault'}
  /vm:
    patch:
      operationId: setState
      summary: Pause or resume
      tags: [firecracker]
      x-when: after
      requestBody: {required: true, content: {application/json: {schema: {$ref: '#/components/schemas/VmState'}}}}
      responses:
        '204': {description: Done}
        '400': {$ref: '#/components/responses/Fault'}
  /vm/config:
    get:
      operationId: getConfig
      summary: The whole configuration, in the form of a config file
      tags: [firecracker]
      responses:
        '200': {description: OK, content: {application/json: {schema: {$ref: '#/components/schemas/Config'}}}}
        '400': {$ref: '#/components/responses/Fault'}
  /machine-config:
    get:
      operationId: getMachineConfig
      summary: vCPUs and memory
      tags: [firecracker]
      responses:
        '200': {description: OK, content: {application/json: {schema: {$ref: '#/components/schemas/MachineConfig'}}}}
        '400': {$ref: '#/components/responses/Fault'}
    put:
      operationId: putMachineConfig
      summary: Set vCPUs and memory
      tags: [firecracker]
      x-when: before
      requestBody: {required: true, content: {application/json: {schema: {$ref: '#/components/schemas/MachineConfig'}}}}
      responses:
        '204': {description: Done}
        '400': {$ref: '#/components/responses/Fault'}
    patch:
      operationId: patchMachineConfig
      summary: Change only the given fields
      tags: [firecracker]
      x-when: before
      requestBody: {content: {application/json: {schema: {$ref: '#/components/schemas/MachineConfigPatch'}}}}
      responses:
        '204': {description: Done}
        '400': {$ref: '#/components/responses/Fault'}
  /cpu-config:
    put:
      operationId: putCpuConfig
      summary: Accepted if it changes nothing
      tags: [firecracker]
      x-when: before
      requestBody: {required: true, content: {application/json: {schema: {$ref: '#/components/schemas/CpuConfig'}}}}
      responses:
        '204': {description: Done}
        '400': {$ref: '#/components/responses/Fault'}
  /boot-source:
    put:
      operationId: putBootSource
      summary: Choose the kernel
      tags: [firecracker]
      x-when: before
      requestBody: {required: true, content: {application/json: {schema: {$ref: '#/components/schemas/BootSource'}}}}
      responses:
        '204': {description: Done}
        '400': {$ref: '#/components/responses/Fault'}
  /drives/{drive_id}:
    parameters: [{name: drive_id, in: path, required: true, schema: {type: string}}]
    put:
      operationId: putDrive
      summary: Add or replace a disk
      tags: [firecracker]
      x-when: before
      requestBody: {required: true, content: {application/json: {schema: {$ref: '#/components/schemas/Drive'}}}}
      responses:
        '204': {description: Done}
        '400': {$ref: '#/components/responses/Fault'}
    patch:
      operationId: patchDrive
      summary: Change a disk's image or rate limit
      tags: [firecracker]
      x-when: after
      requestBody: {required: true, content: {application/json: {schema: {$ref: '#/components/schemas/DrivePatch'}}}}
      responses:
        '204': {description: Done}
        '400': {$ref: '#/components/responses/Fault'}
  /network-interfaces/{iface_id}:
    parameters: [{name: iface_id, in: path, required: true, schema: {type: string}}]
    put:
      operationId: putNetworkInterface
      summary: Add or replace a network interface
      tags: [firecracker]
      x-when: before
      requestBody: {required: true, content: {application/json: {schema: {$ref: '#/components/schemas/NetworkInterface'}}}}
      responses:
        '204': {description: Done}
        '400': {$ref: '#/components/responses/Fault'}
    patch:
      operationId: patchNetworkInterface
      summary: Change an interface's rate limits
      tags: [firecracker]
      x-when: after
      requestBody: {required: true, content: {application/json: {schema: {$ref: '#/components/schemas/NetworkInterfacePatch'}}}}
      responses:
        '204': {description: Done}
        '400': {$ref: '#/components/responses/Fault'}
  /mmds:
    get:
      operationId: getMmds
      summary: The metadata document
      tags: [firecracker]
      responses:
        '200': {description: OK, content: {application/json: {schema: {type: object, additionalProperties: true}}}}
        '400': {$ref: '#/components/responses/Fault'}
    put:
      operationId: putMmds
      summary: Replace it
      tags: [firecracker]
      requestBody: {required: true, content: {application/json: {schema: {type: object, additionalProperties: true}}}}
      responses:
        '204': {description: Done}
        '400': {$ref: '#/components/responses/Fault'}
        '413': {$ref: '#/components/responses/Fault'}
    patch:
      operationId: patchMmds
      summary: Change it by a JSON merge patch
      tags: [firecracker]
      requestBody: {required: true, content: {application/json: {schema: {type: object, additionalProperties: true}}}}
      responses:
        '204': {description: Done}
        '400': {$ref: '#/components/responses/Fault'}
        '413': {$ref: '#/components/responses/Fault'}
  /mmds/config:
    put:
      operationId: putMmdsConfig
      summary: Serve it on some network interfaces
      tags: [firecracker]
      x-when: before
      requestBody: {required: true, content: {application/json: {schema: {$ref: '#/components/schemas/MmdsConfig'}}}}
      responses:
        '204': {description: Done}
        '400': {$ref: '#/components/responses/Fault'}
  /vsock:
    put:
      operationId: putVsock
      summary: Add the vsock device
      tags: [firecracker]
      x-when: before
      requestBody: {required: true, content: {application/json: {schema: {$ref: '#/components/schemas/Vsock'}}}}
      responses:
        '204': {description: Done}
        '400': {$ref: '#/components/responses/Fault'}
  /entropy:
    put:
      operationId: putEntropy
      summary: Add the entropy device
      tags: [firecracker]
      x-when: before
      requestBody: {content: {application/json: {schema: {$ref: '#/components/schemas/Entropy'}}}}
      responses:
        '204': {description: Done}
        '400': {$ref: '#/components/responses/Fault'}
  /balloon:
    get:
      operationId: getBalloon
      summary: The balloon's settings
      tags: [firecracker]
      responses:
        '200': {description: OK, content: {application/json: {schema: {$ref: '#/components/schemas/Balloon'}}}}
        '400': {$ref: '#/components/responses/Fault'}
    put:
      operationId: putBalloon
      summary: Add the balloon
      tags: [firecracker]
      x-when: before
      requestBody: {required: true, content: {application/json: {schema: {$ref: '#/components/schemas/Balloon'}}}}
      responses:
        '204': {description: Done}
        '400': {$ref: '#/components/responses/Fault'}
    patch:
      operationId: patchBalloon
      summary: Inflate or deflate it
      tags: [firecracker]
      x-when: after
      requestBody: {required: true, content: {application/json: {schema: {$ref: '#/components/schemas/BalloonPatch'}}}}
      responses:
        '204': {description: Done}
        '400': {$ref: '#/components/responses/Fault'}
  /balloon/statistics:
    get:
      operationId: getBalloonStats
      summary: Its size, and the guest's latest report
      tags: [firecracker]
      x-when: after
      responses:
        '200': {description: OK, content: {application/json: {schema: {$ref: '#/components/schemas/BalloonStats'}}}}
        '400': {$ref: '#/components/responses/Fault'}
    patch:
      operationId: patchBalloonStats
      summary: Change how often the guest reports
      tags: [firecracker]
      x-when: after
      requestBody: {required: true, content: {application/json: {schema: {$ref: '#/components/schemas/BalloonStatsPatch'}}}}
      responses:
        '204': {description: Done}
        '400': {$ref: '#/components/responses/Fault'}
  /logger:
    put:
      operationId: putLogger
      summary: Set where the log goes, and how much
      tags: [firecracker]
      x-when: before
      requestBody: {content: {application/json: {schema: {$ref: '#/components/schemas/Logger'}}}}
      responses:
        '204': {description: Done}
        '400': {$ref: '#/components/responses/Fault'}
  /metrics:
    put:
      operationId: putMetrics
      summary: Name a file for a line of metrics every minute
      tags: [firecracker]
      x-when: before
      requestBody: {required: true, content: {application/json: {schema: {$ref: '#/components/schemas/Metrics'}}}}
      responses:
        '204': {description: Done}
        '400': {$ref: '#/components/responses/Fault'}
    get:
      operationId: getMetrics
      summary: The statistics in Prometheus's text format
      tags: [vmm]
      responses:
        '200': {description: OK, content: {text/plain: {schema: {type: string}}}}
        '400': {$ref: '#/components/responses/Fault'}
  /serial:
    put:
      operationId: putSerial
      summary: Send the serial port's output to a file
      tags: [firecracker]
      x-when: before
      requestBody: {content: {application/json: {schema: {$ref: '#/components/schemas/Serial'}}}}
      responses:
        '204': {description: Done}
        '400': {$ref: '#/components/responses/Fault'}
  /actions:
    put:
      operationId: act
      summary: Start the VM; once it has started, flush the metrics or press Ctrl-Alt-Del
      tags: [firecracker]
      requestBody: {required: true, content: {application/json: {schema: {$ref: '#/components/schemas/Action'}}}}
      responses:
        '204': {description: Done}
        '400': {$ref: '#/components/responses/Fault'}
  /snapshot/create:
    put:
      operationId: createSnapshot
      summary: Save the VM as a state file and a memory file
      tags: [firecracker]
      x-when: after
      requestBody: {required: true, content: {application/json: {schema: {$ref: '#/components/schemas/SnapshotCreate'}}}}
      responses:
        '204': {description: Done}
        '400': {$ref: '#/components/responses/Fault'}
  /snapshot/load:
    put:
      operationId: loadSnapshot
      summary: Start from a snapshot, opening the host files that it names
      tags: [firecracker]
      x-when: before
      requestBody: {required: true, content: {application/json: {schema: {$ref: '#/components/schemas/SnapshotLoad'}}}}
      responses:
        '204': {description: Done}
        '400': {$ref: '#/components/responses/Fault'}
  /snapshot:
    put:
      operationId: takeSnapshot
      summary: Save the VM while it runs, and report on it
      tags: [vmm]
      x-when: after
      requestBody: {required: true, content: {application/json: {schema: {$ref: '#/components/schemas/Snapshot'}}}}
      responses:
        '200': {description: OK, content: {application/json: {schema: {$ref: '#/components/schemas/SnapshotReport'}}}}
        '400': {$ref: '#/components/responses/Fault'}
  /store:
    put:
      operationId: store
      summary: Start a snapshot to a store, or a park, whose end GET /job/wait tells
      tags: [vmm]
      x-when: after
      requestBody: {content: {application/json: {schema: {$ref: '#/components/schemas/Store'}}}}
      responses:
        '101': {description: 'One byte follows, with a socket for vmm-store save attached by SCM_RIGHTS'}
        '400': {$ref: '#/components/responses/Fault'}
  /fork:
    put:
      operationId: fork
      summary: Start a fork, whose end GET /job/wait tells
      tags: [vmm]
      x-when: after
      requestBody: {required: true, content: {application/json: {schema: {$ref: '#/components/schemas/Fork'}}}}
      responses:
        '101': {description: 'One byte follows, with a socket attached by SCM_RIGHTS. On that comes one byte for each child, with a socket for vmm restore --parent'}
        '400': {$ref: '#/components/responses/Fault'}
  /checkpoint:
    put:
      operationId: checkpoint
      summary: Take or delete a checkpoint
      tags: [vmm]
      x-when: after
      requestBody: {content: {application/json: {schema: {$ref: '#/components/schemas/Checkpoint'}}}}
      responses:
        '200': {description: OK, content: {application/json: {schema: {$ref: '#/components/schemas/JobReport'}}}}
        '400': {$ref: '#/components/responses/Fault'}
  /rollback:
    put:
      operationId: rollBack
      summary: Return the VM and its disks to a checkpoint
      tags: [vmm]
      x-when: after
      requestBody: {content: {application/json: {schema: {$ref: '#/components/schemas/Rollback'}}}}
      responses:
        '200': {description: OK, content: {application/json: {schema: {$ref: '#/components/schemas/JobReport'}}}}
        '400': {$ref: '#/components/responses/Fault'}
  /job:
    get:
      operationId: getJob
      summary: The progress or result of the latest snapshot, fork, checkpoint or rollback
      tags: [vmm]
      x-when: after
      responses:
        '200': {description: OK, content: {application/json: {schema: {$ref: '#/components/schemas/JobReport'}}}}
        '400': {$ref: '#/components/responses/Fault'}
    delete:
      operationId: cancelJob
      summary: Cancel that job, and wait for it
      tags: [vmm]
      x-when: after
      responses:
        '200': {description: OK, content: {application/json: {schema: {$ref: '#/components/schemas/JobReport'}}}}
        '400': {$ref: '#/components/responses/Fault'}
  /job/wait:
    get:
      operationId: waitForJob
      summary: Wait for that job
      tags: [vmm]
      x-when: after
      responses:
        '200': {description: OK, content: {application/json: {schema: {$ref: '#/components/schemas/JobReport'}}}}
        '400': {$ref: '#/components/responses/Fault'}
  /vm/stop:
    put:
      operationId: stop
      summary: End the VM and the monitor at once
      tags: [vmm]
      requestBody: {content: {application/json: {schema: {$ref: '#/components/schemas/Stop'}}}}
      responses:
        '204': {description: Done}
        '400': {$ref: '#/components/responses/Fault'}
  /vm/wait:
    get:
      operationId: wait
      summary: Wait for the VM to end
      tags: [vmm]
      responses:
        '200': {description: OK, content: {application/json: {schema: {$ref: '#/components/schemas/Ending'}}}}
        '400': {$ref: '#/components/responses/Fault'}
  /stats:
    get:
      operationId: getStats
      summary: Memory, vCPUs, devices and the latest migration
      tags: [vmm]
      responses:
        '200': {description: OK, content: {application/json: {schema: {$ref: '#/components/schemas/Stats'}}}}
        '400': {$ref: '#/components/responses/Fault'}
  /heat:
    get:
      operationId: getHeat
      summary: The heat map; needs --aging, --reclaim or --reclaim-after
      tags: [vmm]
      x-when: after
      parameters:
        - {name: cells, in: query, schema: {type: integer, minimum: 1, maximum: 16384, default: 256}}
      responses:
        '200': {description: OK, content: {application/json: {schema: {$ref: '#/components/schemas/Heat'}}}}
        '400': {$ref: '#/components/responses/Fault'}
  /reclaim:
    put:
      operationId: reclaim
      summary: Evict the coldest memory; needs --aging, --reclaim or --reclaim-after
      tags: [vmm]
      x-when: after
      requestBody: {content: {application/json: {schema: {$ref: '#/components/schemas/Reclaim'}}}}
      responses:
        '200': {description: OK, content: {application/json: {schema: {$ref: '#/components/schemas/ReclaimReport'}}}}
        '400': {$ref: '#/components/responses/Fault'}
  /migration:
    put:
      operationId: migrate
      summary: Start sending the VM
      tags: [vmm]
      x-when: after
      requestBody: {required: true, content: {application/json: {schema: {$ref: '#/components/schemas/Migrate'}}}}
      responses:
        '200': {description: OK, content: {application/json: {schema: {$ref: '#/components/schemas/MigrationReport'}}}}
        '400': {$ref: '#/components/responses/Fault'}
    get:
      operationId: getMigration
      summary: The progress or result of the latest migration
      tags: [vmm]
      responses:
        '200': {description: OK, content: {application/json: {schema: {$ref: '#/components/schemas/MigrationReport'}}}}
        '400': {$ref: '#/components/responses/Fault'}
    patch:
      operationId: recoverMigration
      summary: Carry a broken migration on at a new address
      tags: [vmm]
      x-when: after
      requestBody: {required: true, content: {application/json: {schema: {$ref: '#/components/schemas/Recover'}}}}
      responses:
        '200': {description: OK, content: {application/json: {schema: {$ref: '#/components/schemas/MigrationReport'}}}}
        '400': {$ref: '#/components/responses/Fault'}
    delete:
      operationId: cancelMigration
      summary: Cancel a migration that has not passed its commit point
      tags: [vmm]
      x-when: after
      responses:
        '200': {description: OK, content: {application/json: {schema: {$ref: '#/components/schemas/MigrationReport'}}}}
        '400': {$ref: '#/components/responses/Fault'}
  /migration/receive:
    put:
      operationId: receive
      summary: Listen for a VM, and give it the drives, interfaces and vsock that were put here
      tags: [vmm]
      x-when: before
      requestBody: {required: true, content: {application/json: {schema: {$ref: '#/components/schemas/Receive'}}}}
      responses:
        '200': {description: OK, content: {application/json: {schema: {$ref: '#/components/schemas/Listening'}}}}
        '400': {$ref: '#/components/responses/Fault'}
  /vsock/connect:
    put:
      operationId: connectVsock
      summary: Connect to a vsock port in the guest
      tags: [vmm]
      x-when: after
      requestBody: {required: true, content: {application/json: {schema: {$ref: '#/components/schemas/Connect'}}}}
      responses:
        '101': {description: 'One byte follows, with the connected stream attached to it by SCM_RIGHTS'}
        '503': {$ref: '#/components/responses/Fault'}
        '400': {$ref: '#/components/responses/Fault'}

components:
  responses:
    Fault: {description: Refused or failed, content: {application/json: {schema: {$ref: '#/components/schemas/Error'}}}}
  schemas:
    Error:
      type: object
      required: [fault_message]
      properties:
        fault_message: {type: string, description: "One line that names the cause"}
    InstanceInfo:
      type: object
      required: [id, state, vmm_version, app_name]
      properties:
        id: {type: string}
        state: {type: string, enum: [Not started, Running, Paused]}
        vmm_version: {type: string}
        app_name: {type: string}
    Version:
      type: object
      required: [firecracker_version, vmm_version]
      properties:
        firecracker_version: {type: string}
        vmm_version: {type: string}
    VmState:
      type: object
      required: [state]
      properties:
        state: {type: string, enum: [Paused, Resumed]}
    Config:
      type: object
      description: Also the format of --config-file, where an unknown key at the top is only a warning.
      required: [boot-source]
      properties:
        boot-source: {$ref: '#/components/schemas/BootSource'}
        machine-config: {$ref: '#/components/schemas/MachineConfig'}
        drives: {type: array, maxItems: 24, items: {$ref: '#/components/schemas/Drive'}}
        network-interfaces: {type: array, maxItems: 24, items: {$ref: '#/components/schemas/NetworkInterface'}}
        vsock: {$ref: '#/components/schemas/Vsock'}
        entropy: {$ref: '#/components/schemas/Entropy'}
        balloon: {$ref: '#/components/schemas/Balloon'}
        logger: {$ref: '#/components/schemas/Logger'}
        metrics: {$ref: '#/components/schemas/Metrics'}
        serial: {$ref: '#/components/schemas/Serial'}
        mmds-config: {$ref: '#/components/schemas/MmdsConfig'}
        cpu-config: {type: object, nullable: true, x-refused: true}
        pmem: {type: array, items: {type: object}, x-refused: true}
        memory-hotplug: {type: object, nullable: true, x-refused: true}
    MachineConfig:
      type: object
      required: [vcpu_count, mem_size_mib]
      properties: &machine
        vcpu_count: {type: integer, minimum: 1, maximum: 255, description: "1 until it is set"}
        mem_size_mib: {type: integer, minimum: 2, maximum: 2097152, description: "128 until it is set"}
        smt: {type: boolean, description: "Show the vCPUs as pairs of threads"}
        track_dirty_pages: {type: boolean, description: "Diff snapshots work either way"}
        huge_pages: {type: string, enum: [None, Transparent, 2M], description: "2M is hugetlb; the others are both transparent huge pages"}
        cpu_template: {type: string, enum: [None, C3, T2, T2S, T2CL, T2A, V1N1], description: "A CPU baseline; V1N1 is refused"}
    MachineConfigPatch:
      type: object
      properties: *machine
    CpuConfig:
      type: object
      properties:
        kvm_capabilities: {x-refused: true}
        cpuid_modifiers: {x-refused: true}
        msr_modifiers: {x-refused: true}
        reg_modifiers: {x-refused: true}
        vcpu_features: {x-refused: true}
    BootSource:
      type: object
      required: [kernel_image_path]
      properties:
        kernel_image_path: {type: string, description: "bzImage, ELF or arm64 Image, gzipped or not"}
        initrd_path: {type: string, nullable: true}
        boot_args: {type: string, nullable: true, description: "The default has a serial console, and ends the VM on a panic"}
    TokenBucket:
      type: object
      description: A size or refill_time of 0 means no limit.
      required: [size, refill_time]
      properties:
        size: {type: integer, format: int64, minimum: 0}
        refill_time: {type: integer, format: int64, minimum: 0, description: "Milliseconds from empty to full"}
        one_time_burst: {type: integer, format: int64, minimum: 0, description: "Extra tokens that are never refilled"}
    RateLimiter:
      type: object
      nullable: true
      description: In a PATCH, a bucket that is left out stays as it is.
      properties:
        bandwidth: {$ref: '#/components/schemas/TokenBucket'}
        ops: {$ref: '#/components/schemas/TokenBucket'}
    Drive:
      type: object
      required: [drive_id, path_on_host, is_root_device]
      properties:
        drive_id: {type: string}
        path_on_host: {type: string, description: "A raw image or a block device"}
        is_root_device: {type: boolean, description: "Makes it /dev/vda, and adds root= and ro or rw to boot_args"}
        is_read_only: {type: boolean}
        partuuid: {type: string, nullable: true, description: "Boot from this partition of the root device"}
        cache_type: {type: string, enum: [Unsafe, Writeback], default: Unsafe, description: "Unsafe ignores the guest's flushes"}
        io_engine: {type: string, enum: [Sync, Async], default: Sync, description: "Async is io_uring"}
        rate_limiter: {$ref: '#/components/schemas/RateLimiter'}
        socket: {type: string, nullable: true, x-refused: true}
    DrivePatch:
      type: object
      required: [drive_id]
      properties:
        drive_id: {type: string}
        path_on_host: {type: string, description: "Another image, or the same one after a resize"}
        rate_limiter: {$ref: '#/components/schemas/RateLimiter'}
    NetworkInterface:
      type: object
      required: [iface_id, host_dev_name]
      properties:
        iface_id: {type: string}
        host_dev_name: {type: string, description: "The tap"}
        guest_mac: {type: string, nullable: true, description: "Random by default"}
        rx_rate_limiter: {$ref: '#/components/schemas/RateLimiter'}
        tx_rate_limiter: {$ref: '#/components/schemas/RateLimiter'}
        mtu: {x-refused: true}
        allow_mmds_requests: {x-refused: true}
    NetworkInterfacePatch:
      type: object
      required: [iface_id]
      properties:
        iface_id: {type: string}
        rx_rate_limiter: {$ref: '#/components/schemas/RateLimiter'}
        tx_rate_limiter: {$ref: '#/components/schemas/RateLimiter'}
    MmdsConfig:
      type: object
      nullable: true
      required: [network_interfaces]
      properties:
        network_interfaces: {type: array, items: {type: string}, description: "Their ids"}
        version: {type: string, enum: [V1, V2], default: V1, description: "V2 needs a token"}
        ipv4_address: {type: string, default: 169.254.169.254}
        imds_compat: {type: boolean, description: "Answer in text even if JSON is asked for"}
    Vsock:
      type: object
      nullable: true
      required: [guest_cid, uds_path]
      properties:
        guest_cid: {type: integer, format: int64, minimum: 3, maximum: 4294967294}
        uds_path: {type: string, description: "Takes CONNECT PORT from the host; the guest's connections go to PATH_PORT"}
        vsock_id: {type: string, deprecated: true}
    Entropy:
      type: object
      nullable: true
      properties:
        rate_limiter: {$ref: '#/components/schemas/RateLimiter'}
    Balloon:
      type: object
      nullable: true
      required: [amount_mib, deflate_on_oom]
      properties:
        amount_mib: {type: integer, minimum: 0, maximum: 2097152}
        deflate_on_oom: {type: boolean}
        stats_polling_interval_s: {type: integer, minimum: 0, maximum: 65535, description: "0 for no statistics"}
        free_page_reporting: {type: boolean}
        free_page_hinting: {type: boolean, x-refused: true}
    BalloonPatch:
      type: object
      required: [amount_mib]
      properties:
        amount_mib: {type: integer, minimum: 0, maximum: 2097152}
    BalloonStatsPatch:
      type: object
      required: [stats_polling_interval_s]
      properties:
        stats_polling_interval_s: {type: integer, minimum: 0, maximum: 65535}
    BalloonStats:
      type: object
      description: Pages are 4 KiB. An optional field is there once the guest has reported it.
      required: [target_pages, actual_pages, target_mib, actual_mib]
      properties:
        target_pages: {type: integer, format: int64, minimum: 0}
        actual_pages: {type: integer, format: int64, minimum: 0}
        target_mib: {type: integer, format: int64, minimum: 0}
        actual_mib: {type: integer, format: int64, minimum: 0}
        swap_in: {type: integer, format: int64, minimum: 0}
        swap_out: {type: integer, format: int64, minimum: 0}
        major_faults: {type: integer, format: int64, minimum: 0}
        minor_faults: {type: integer, format: int64, minimum: 0}
        free_memory: {type: integer, format: int64, minimum: 0}
        total_memory: {type: integer, format: int64, minimum: 0}
        available_memory: {type: integer, format: int64, minimum: 0}
        disk_caches: {type: integer, format: int64, minimum: 0}
        hugetlb_allocations: {type: integer, format: int64, minimum: 0}
        hugetlb_failures: {type: integer, format: int64, minimum: 0}
        oom_kill: {type: integer, format: int64, minimum: 0}
        alloc_stall: {type: integer, format: int64, minimum: 0}
        async_scan: {type: integer, format: int64, minimum: 0}
        direct_scan: {type: integer, format: int64, minimum: 0}
        async_reclaim: {type: integer, format: int64, minimum: 0}
        direct_reclaim: {type: integer, format: int64, minimum: 0}
    Logger:
      type: object
      nullable: true
      description: A field that is left out stays as it is.
      properties:
        log_path: {type: string, description: "A file or FIFO; stderr until it is set"}
        level: {type: string, default: Info, description: "Off, Error, Warning, Info, Debug or Trace, in any case"}
        show_level: {type: boolean}
        show_log_origin: {type: boolean}
        module: {x-refused: true}
    Metrics:
      type: object
      nullable: true
      required: [metrics_path]
      properties:
        metrics_path: {type: string, description: "A file or FIFO"}
        emit_id: {type: boolean, description: "Put the VM's id in each line"}
        properties: {type: object, additionalProperties: {type: string}, description: "Copied into each line"}
    Serial:
      type: object
      properties:
        serial_out_path: {type: string, description: "A file or FIFO"}
        rate_limiter: {x-refused: true}
    Action:
      type: object
      required: [action_type]
      properties:
        action_type: {type: string, enum: [InstanceStart, FlushMetrics, SendCtrlAltDel]}
    SnapshotCreate:
      type: object
      required: [snapshot_path, mem_file_path]
      properties:
        snapshot_path: {type: string}
        mem_file_path: {type: string, description: "A flat image of guest memory"}
        snapshot_type: {type: string, enum: [Full, Diff], default: Full, description: "Diff writes what changed since the last snapshot or load"}
    SnapshotLoad:
      type: object
      description: A snapshot that holds its own memory needs neither mem_backend nor mem_file_path.
      required: [snapshot_path]
      properties:
        snapshot_path: {type: string}
        mem_backend: {$ref: '#/components/schemas/MemoryBackend'}
        mem_file_path: {type: string, deprecated: true, description: "The same as a File backend"}
        resume_vm: {type: boolean, description: "Otherwise it is left paused"}
        network_overrides: {type: array, maxItems: 24, items: {$ref: '#/components/schemas/NetworkOverride'}}
        vsock_override: {$ref: '#/components/schemas/VsockOverride'}
        huge_pages: {type: string, enum: [Snapshot, None, Transparent, 2M], description: "Only 2M gives hugetlb"}
        track_dirty_pages: {type: boolean, description: "Diff snapshots work either way"}
        enable_diff_snapshots: {type: boolean, deprecated: true}
        clock_realtime: {type: boolean, description: "The wall clock is brought up to date either way"}
    MemoryBackend:
      type: object
      required: [backend_type, backend_path]
      properties:
        backend_type: {type: string, enum: [File, Uffd]}
        backend_path: {type: string, description: "The memory file, or the socket of a page-fault handler"}
    NetworkOverride:
      type: object
      required: [iface_id, host_dev_name]
      properties:
        iface_id: {type: string}
        host_dev_name: {type: string}
    VsockOverride:
      type: object
      required: [uds_path]
      properties:
        uds_path: {type: string}
    Snapshot:
      type: object
      required: [path]
      properties:
        path: {type: string}
        base: {type: string, description: "Store only what differs from this snapshot"}
        memory_path: {type: string, description: "Keep memory in this file, as a flat image"}
        pause: {type: boolean, description: "Pause the guest for the whole write"}
        disks: {type: boolean, description: "Save the contents of all disks too"}
    Store:
      type: object
      additionalProperties: false
      properties:
        park: {type: boolean, description: Take all disks along and end the VM}
        pause: {type: boolean}
        disks: {type: boolean}
    Fork:
      type: object
      required: [count]
      properties:
        count: {type: integer, minimum: 1, maximum: 128}
    Checkpoint:
      type: object
      properties:
        tag: {type: string}
        delete: {type: boolean}
    Rollback:
      type: object
      properties:
        tag: {type: string, description: "By default, the latest checkpoint"}
    JobReport:
      type: object
      required: [kind, status, phase, total_ms, downtime_ms, bytes, done_bytes, total_bytes, live]
      properties:
        kind: {type: string, enum: [snapshot, park, fork, checkpoint, rollback]}
        status: {type: string, enum: [running, completed, failed, cancelled]}
        error: {type: string}
        phase: {type: string}
        total_ms: {type: number}
        downtime_ms: {type: number}
        bytes: {type: integer, format: int64, minimum: 0, description: "Copied"}
        done_bytes: {type: integer, format: int64, minimum: 0}
        total_bytes: {type: integer, format: int64, minimum: 0}
        live: {type: boolean}
    SnapshotReport:
      type: object
      required: [status, phase, total_ms, downtime_ms, bytes, done_bytes, total_bytes, live, path]
      properties:
        kind: {type: string, enum: [snapshot]}
        status: {type: string, enum: [completed]}
        phase: {type: string}
        total_ms: {type: number}
        downtime_ms: {type: number}
        bytes: {type: integer, format: int64, minimum: 0, description: "Written"}
        done_bytes: {type: integer, format: int64, minimum: 0}
        total_bytes: {type: integer, format: int64, minimum: 0}
        live: {type: boolean, description: "The guest ran while its memory was written"}
        path: {type: string}
    Stop:
      type: object
      properties:
        force: {type: boolean, description: "Even while a migration's target needs memory from here"}
    Ending:
      type: object
      required: [reason, status]
      properties:
        reason: {type: string, description: "poweroff, reboot, panic, stopped, migrated, parked or error"}
        status: {type: integer, description: "The monitor's exit status, or 128 plus its signal"}
        error: {type: string}
    Stats:
      type: object
      required: [name, pid, state, backend, memory_bytes, resident_bytes, working_set_bytes,
                 evicted_bytes, absent_bytes, cold_store_bytes, faults, refaults, aging_passes,
                 vcpus, devices, migration]
      properties:
        name: {type: string}
        pid: {type: integer}
        state: {type: string, enum: [empty, incoming, running, paused, handed_over, exited]}
        backend: {type: string, nullable: true, description: "anon, memfd or hugetlb"}
        memory_bytes: {type: integer, format: int64, minimum: 0}
        resident_bytes: {type: integer, format: int64, minimum: 0}
        working_set_bytes: {type: integer, format: int64, minimum: 0, nullable: true, description: "Null unless aging is on"}
        working_set_age_ms: {type: integer, format: int64, minimum: 0, nullable: true, description: "Since its oldest part was measured"}
        huge_bytes: {type: integer, format: int64, minimum: 0, nullable: true, description: "Resident in huge pages; null before Linux 6.7"}
        evicted_bytes: {type: integer, format: int64, minimum: 0}
        absent_bytes: {type: integer, format: int64, minimum: 0, description: "Still with a migration's source or in a snapshot"}
        cold_store_bytes: {type: integer, format: int64, minimum: 0}
        faults: {type: integer, format: int64, minimum: 0}
        refaults: {type: integer, format: int64, minimum: 0, description: "Faults on evicted pages"}
        aging_passes: {type: integer, format: int64, minimum: 0}
        vcpus: {type: array, items: {$ref: '#/components/schemas/VcpuStats'}}
        devices: {type: array, items: {$ref: '#/components/schemas/DeviceStats'}}
        migration: {type: object, nullable: true, allOf: [{$ref: '#/components/schemas/MigrationReport'}]}
    VcpuStats:
      type: object
      properties:
        index: {type: integer}
        thread_id: {type: integer}
        exits: {type: integer, format: int64, minimum: 0, description: "To the monitor; the sum of the next five"}
        io_exits: {type: integer, format: int64, minimum: 0}
        mmio_exits: {type: integer, format: int64, minimum: 0}
        memory_fault_exits: {type: integer, format: int64, minimum: 0}
        signal_exits: {type: integer, format: int64, minimum: 0}
        other_exits: {type: integer, format: int64, minimum: 0}
        run_ns: {type: integer, format: int64, minimum: 0, description: "On a host CPU"}
        steal_ns: {type: integer, format: int64, minimum: 0, description: "Waiting for one"}
        kvm: {type: object, additionalProperties: {type: integer, format: int64, minimum: 0}, description: "KVM's own statistics"}
    DeviceStats:
      type: object
      required: [kind, id, path, read_bytes, written_bytes, operations, errors]
      properties:
        kind: {type: string, enum: [disk, net, vsock, rng, balloon]}
        id: {type: string, nullable: true}
        path: {type: string, nullable: true, description: "The image, tap or socket"}
        read_only: {type: boolean}
        format: {type: string, enum: [qcow2]}
        overlay: {type: string}
        cow: {type: boolean}
        capacity_bytes: {type: integer, format: int64, minimum: 0}
        mac: {type: string}
        cid: {type: integer, format: int64, minimum: 0}
        read_bytes: {type: integer, format: int64, minimum: 0, description: "As the guest sees it"}
        written_bytes: {type: integer, format: int64, minimum: 0}
        operations: {type: integer, format: int64, minimum: 0}
        errors: {type: integer, format: int64, minimum: 0}
    Heat:
      type: object
      required: [name, memory_bytes, hot_bytes, cold_bytes, evicted_bytes, unused_bytes, cells]
      properties:
        name: {type: string}
        memory_bytes: {type: integer, format: int64, minimum: 0}
        hot_bytes: {type: integer, format: int64, minimum: 0}
        cold_bytes: {type: integer, format: int64, minimum: 0}
        evicted_bytes: {type: integer, format: int64, minimum: 0}
        unused_bytes: {type: integer, format: int64, minimum: 0}
        cells: {type: array, items: {$ref: '#/components/schemas/HeatCell'}, description: "Equal slices of memory, in order"}
    HeatCell:
      type: object
      required: [hot_bytes, cold_bytes, evicted_bytes, unused_bytes]
      properties:
        hot_bytes: {type: integer, format: int64, minimum: 0, description: "Resident and in recent use"}
        cold_bytes: {type: integer, format: int64, minimum: 0, description: "Resident and idle"}
        evicted_bytes: {type: integer, format: int64, minimum: 0, description: "In the cold store, or not yet loaded"}
        unused_bytes: {type: integer, format: int64, minimum: 0, description: "Never touched, or given back"}
    Reclaim:
      type: object
      properties:
        bytes: {type: integer, format: int64, minimum: 1, description: "At most this much; by default all that is idle"}
    ReclaimReport:
      type: object
      required: [reclaimed_bytes]
      properties:
        reclaimed_bytes: {type: integer, format: int64, minimum: 0}
    Migrate:
      type: object
      required: [address]
      properties:
        address: {type: string, description: "unix:PATH or tcp:HOST:PORT"}
        mode: {type: string, enum: [auto, postcopy, precopy], default: auto}
        key_file: {type: string, description: "TCP needs this or insecure"}
        insecure: {type: boolean}
        disks: {type: boolean, description: "Take all disks along"}
        bandwidth_bytes: {type: integer, format: int64, minimum: 0, description: "A second; 0 is unlimited"}
        link_timeout_ms: {type: integer, format: int64, minimum: 0, description: "Silence after which the link counts as broken"}
        wait: {type: boolean, description: "Answer when it has ended. The source exits then, so polling can miss the result"}
    Recover:
      type: object
      required: [address]
      properties:
        address: {type: string}
        wait: {type: boolean}
    Receive:
      type: object
      required: [address]
      properties:
        address: {type: string, description: "TCP port 0 picks a free one"}
        key_file: {type: string}
        insecure: {type: boolean}
        link_timeout_ms: {type: integer, format: int64, minimum: 0}
        faults: {type: string, enum: [per-vcpu, exit, single], default: per-vcpu}
        same_paths: {type: boolean, description: "Open the host files that the source names, where none was put here"}
    Listening:
      type: object
      required: [address]
      properties:
        address: {type: string}
    MigrationReport:
      type: object
      description: How a migration ended is in status, not in the HTTP status.
      required: [status, direction, phase, total_ms, downtime_ms, bytes, done_bytes, total_bytes,
                 faults, fault_p50_us, fault_p99_us, reconnects, rounds]
      properties:
        status: {type: string, enum: [running, completed, failed, cancelled]}
        error: {type: string}
        direction: {type: string, enum: [outgoing, incoming]}
        phase: {type: string}
        total_ms: {type: number}
        downtime_ms: {type: number}
        bytes: {type: integer, format: int64, minimum: 0, description: "Over the link"}
        done_bytes: {type: integer, format: int64, minimum: 0, description: "Of guest memory and disks"}
        disk_bytes: {type: integer, format: int64, minimum: 0, description: "Those of bytes that were disks' contents"}
        total_bytes: {type: integer, format: int64, minimum: 0}
        faults: {type: integer, format: int64, minimum: 0}
        fault_p50_us: {type: integer, format: int64, minimum: 0}
        fault_p99_us: {type: integer, format: int64, minimum: 0}
        reconnects: {type: integer, format: int64, minimum: 0}
        rounds: {type: integer, format: int64, minimum: 0, description: "Of precopy"}
    Connect:
      type: object
      required: [port]
      properties:
        port: {type: integer, format: int64, minimum: 0, maximum: 4294967295}
        timeout_ms: {type: integer, minimum: 1, maximum: 60000, default: 10000}
