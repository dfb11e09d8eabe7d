; The handler that launches a kernel on XLA's stream, through the driver's API.
;
; `driver.py` puts the kernel's figures in place of the names after the dollar signs, and fills the
; variables. A CUkernel belongs to no context: the driver takes that from the stream, so one handler
; serves every card. The byte offsets are those of xla/ffi/api/c_api.h, version 0.3.
;
; The kernel's PTX has the digest $digest.

declare i1 @ffi_answer(ptr)
declare void @ffi_buffers(ptr, ptr)
declare i32 @snprintf(ptr, i64, ptr, ...)

@cuLaunchKernel_address = global ptr null
@cuGetErrorName_address = global ptr null
@kernel_handle = global ptr null

@message = private constant [43 x i8] c"the workbench cannot launch its kernel: %s\00"
@unknown = private constant [14 x i8] c"unknown error\00"
@absent = private constant [27 x i8] c"the CUDA driver is missing\00"

define internal ptr @error(ptr %api, ptr %cause) {
  %text = alloca [200 x i8]
  %request = alloca { i64, ptr, ptr, i32 }
  call i32 (ptr, i64, ptr, ...) @snprintf(ptr %text, i64 200, ptr @message, ptr %cause)
  ; 13 is XLA_FFI_Error_Code_INTERNAL.
  store { i64, ptr, ptr, i32 } { i64 32, ptr null, ptr null, i32 13 }, ptr %request
  %text.at = getelementptr i8, ptr %request, i64 16  ; XLA_FFI_Error_Create_Args.message
  store ptr %text, ptr %text.at
  %create.at = getelementptr i8, ptr %api, i64 48  ; XLA_FFI_Api.XLA_FFI_Error_Create
  %create = load ptr, ptr %create.at
  %error = call ptr %create(ptr %request)
  ret ptr %error
}

define ptr @handler(ptr %frame) {
entry:
  %buffers = alloca [$count x ptr]
  %parameters = alloca [$count x ptr]
  %request = alloca { i64, ptr, ptr, ptr }
  %name = alloca ptr
  %query = call i1 @ffi_answer(ptr %frame)
  br i1 %query, label %done, label %start
start:
  %api.at = getelementptr i8, ptr %frame, i64 16  ; XLA_FFI_CallFrame.api
  %api = load ptr, ptr %api.at
  %kernel = load atomic ptr, ptr @kernel_handle acquire, align 8
  %unloaded = icmp eq ptr %kernel, null
  br i1 %unloaded, label %no.driver, label %ask
no.driver:
  %missing = call ptr @error(ptr %api, ptr @absent)
  ret ptr %missing
ask:
  %context.from = getelementptr i8, ptr %frame, i64 24  ; XLA_FFI_CallFrame.ctx
  %context = load ptr, ptr %context.from
  store { i64, ptr, ptr, ptr } { i64 32, ptr null, ptr null, ptr null }, ptr %request
  %context.at = getelementptr i8, ptr %request, i64 16  ; XLA_FFI_Stream_Get_Args.ctx
  store ptr %context, ptr %context.at
  %get.at = getelementptr i8, ptr %api, i64 80  ; XLA_FFI_Api.XLA_FFI_Stream_Get
  %get = load ptr, ptr %get.at
  %refusal = call ptr %get(ptr %request)
  %granted = icmp eq ptr %refusal, null
  br i1 %granted, label %gather, label %refused
refused:
  ret ptr %refusal
gather:
  call void @ffi_buffers(ptr %frame, ptr %buffers)
  br label %point
point:  ; The driver takes the address of each parameter.
  %k = phi i64 [0, %gather], [%k.next, %point]
  %buffer.at = getelementptr ptr, ptr %buffers, i64 %k
  %parameter.at = getelementptr ptr, ptr %parameters, i64 %k
  store ptr %buffer.at, ptr %parameter.at
  %k.next = add i64 %k, 1
  %more = icmp ult i64 %k.next, $count
  br i1 %more, label %point, label %launch
launch:
  %stream.at = getelementptr i8, ptr %request, i64 24  ; XLA_FFI_Stream_Get_Args.stream
  %stream = load ptr, ptr %stream.at
  %cuLaunchKernel = load ptr, ptr @cuLaunchKernel_address
  %status = call i32 %cuLaunchKernel(ptr %kernel, i32 $blocks, i32 1, i32 1, i32 $block, i32 1, i32 1, i32 0, ptr %stream, ptr %parameters, ptr null)
  %launched = icmp eq i32 %status, 0
  br i1 %launched, label %done, label %failed
failed:
  store ptr null, ptr %name
  %cuGetErrorName = load ptr, ptr @cuGetErrorName_address
  call i32 %cuGetErrorName(i32 %status, ptr %name)
  %known = load ptr, ptr %name
  %nameless = icmp eq ptr %known, null
  %cause = select i1 %nameless, ptr @unknown, ptr %known
  %failure = call ptr @error(ptr %api, ptr %cause)
  ret ptr %failure
done:
  ret ptr null
}
