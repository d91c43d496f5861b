# actionlint accepts the workflows that use this action, but it has not been run on GitHub.
name: Install softefa
description: Installs the softefa command and its pytest plugin into the job's Python.
inputs:
  package:
    description: A wheel, or anything else that pip takes. By default it is this action's own version.
    default: ''
  rdma-core:
    description: Whether to install Ubuntu's rdma-core and libfabric too.
    default: 'true'
runs:
  using: composite
  steps:
    - shell: bash
      env:
        PACKAGE: ${{ inputs.package }}
        WITH_RDMA_CORE: ${{ inputs.rdma-core }}
        REPOSITORY: ${{ github.action_repository }}
        VERSION: ${{ github.action_ref }}
        GH_TOKEN: ${{ github.token }}
      run: '"$GITHUB_ACTION_PATH/packaging/action.sh"'
